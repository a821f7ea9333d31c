"""Times Nova's own filter-and-weigh step on hosts held in memory: no database, RPC or Placement.

It runs under Nova's interpreter and never from the repository's root, whose `placement` directory
would hide OpenStack's:

    $COREPAIR_NOVA_PYTHON -P benchmarks/peers/nova_pipeline.py --hosts 1000

It prints {"nova": {"median_ms", "p99_ms", "decisions", "hosts_passed"}}. With --config-file, a
second pipeline with that file's filters and weighers takes turns with the default one, and is
printed as "configured". The hosts are h0, h1 and so on.
"""

import argparse
import gc
import json
import logging
import random
import statistics
import time
import uuid
import warnings
from typing import Any
from unittest import mock


def load_nova() -> None:
    warnings.simplefilter("ignore")
    from nova import monkey_patch

    # Releases that can use threads are told to. Older ones have patched in eventlet by now.
    if hasattr(monkey_patch, "is_patched") and not monkey_patch.is_patched():
        monkey_patch.patch(backend="threading")
    from oslo_utils import netutils

    netutils.get_my_ipv4 = lambda: "127.0.0.1"  # It would ask for the route to a public address.
    from nova import objects

    objects.register_all()


def build_host_states(count: int) -> list[Any]:
    from nova import objects
    from nova.scheduler.host_manager import HostState
    from oslo_utils import timeutils

    rng, now, hosts = random.Random(1), timeutils.utcnow(), []
    for number in range(count):
        name = f"h{number}"
        node = objects.ComputeNode(
            uuid=str(uuid.uuid4()),
            host=name,
            hypervisor_hostname=name,
            vcpus=64,
            vcpus_used=rng.randint(0, 48),
            memory_mb=262144,
            free_ram_mb=rng.randint(16384, 262144),
            local_gb=2000,
            local_gb_used=0,
            free_disk_gb=rng.randint(100, 2000),
            disk_available_least=None,
            updated_at=None,
            numa_topology=None,
            pci_device_pools=None,
            host_ip="127.0.0.1",
            hypervisor_type="QEMU",
            hypervisor_version=9000000,
            cpu_info="{}",
            stats={},
            metrics="[]",
            supported_hv_specs=[objects.HVSpec(arch="x86_64", hv_type="kvm", vm_mode="hvm")],
            cpu_allocation_ratio=4.0,
            ram_allocation_ratio=1.0,
            disk_allocation_ratio=1.0,
        )
        service = {"host": name, "binary": "nova-compute", "disabled": False, "forced_down": False}
        host = HostState(name, name, "cell")
        host.update(node, service | {"last_seen_up": now, "created_at": now}, [], {})
        host.allocation_candidates = [{"mappings": {}}]
        hosts.append(host)
    return hosts


def build_request_spec(
    vcpus: int = 4,
    project_id: str = "p",
    extra_specs: dict[str, str] | None = None,
    **overrides: Any,
) -> Any:
    from nova import context, objects

    flavor = objects.Flavor(
        name="f",
        flavorid="f",
        vcpus=vcpus,
        memory_mb=2048 * vcpus,
        root_gb=10,
        ephemeral_gb=0,
        swap=0,
        extra_specs=extra_specs or {},
    )
    fields = {
        "instance_uuid": str(uuid.uuid4()),
        "flavor": flavor,
        "image": objects.ImageMeta(properties=objects.ImageMetaProps()),
        "project_id": project_id,
        "num_instances": 1,
        "scheduler_hints": {},
        "requested_resources": [],
        "is_bfv": False,
    }
    unset = dict.fromkeys(
        ("numa_topology", "pci_requests", "instance_group", "availability_zone"),
    ) | dict.fromkeys(("ignore_hosts", "force_hosts", "force_nodes", "requested_destination"))
    return objects.RequestSpec(context.get_admin_context(), **(unset | fields | overrides))


def build_host_manager(config_files: list[str]) -> Any:
    """Nova's pipeline, with the filters and weighers that these files enable."""
    from nova.conf import CONF
    from nova.scheduler.host_manager import HostManager

    CONF([], default_config_files=config_files, default_config_dirs=[])
    CONF.set_override("service_down_time", 10**6)
    reads_database = ("refresh_cells_caches", "_init_aggregates", "_init_instance_info")
    with mock.patch.multiple(HostManager, **dict.fromkeys(reads_database, mock.DEFAULT)):
        return HostManager()


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Nova's filters and weighers.")
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--decisions", type=int, default=30)
    parser.add_argument("--config-file")
    arguments = parser.parse_args()
    load_nova()
    logging.disable(logging.INFO)
    pipelines = {"nova": build_host_manager([])}
    if arguments.config_file:
        pipelines["configured"] = build_host_manager([arguments.config_file])
    hosts = build_host_states(arguments.hosts)
    gc.collect()
    gc.freeze()

    rng, warm_up = random.Random(2), 3
    milliseconds: dict[str, list[float]] = {name: [] for name in pipelines}
    fewest_passed = dict.fromkeys(pipelines, len(hosts))
    for _ in range(warm_up + arguments.decisions):
        vcpus, project = rng.choice([1, 1, 2, 4, 8]), f"tenant-{rng.randrange(50)}"
        for name, pipeline in pipelines.items():
            spec = build_request_spec(vcpus, project)
            started = time.perf_counter()
            passed = pipeline.get_filtered_hosts(hosts, spec)
            pipeline.get_weighed_hosts(passed, spec)
            milliseconds[name].append((time.perf_counter() - started) * 1000)
            fewest_passed[name] = min(fewest_passed[name], len(passed))
    results = {
        name: {
            "median_ms": statistics.median(times[warm_up:]),
            "p99_ms": statistics.quantiles(times[warm_up:], n=100, method="inclusive")[98],
            "decisions": arguments.decisions,
            "hosts_passed": fewest_passed[name],
        }
        for name, times in milliseconds.items()
    }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
