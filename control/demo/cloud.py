"""Generates the demo's hosts, tenants, VMs and usage history."""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from itertools import count

from corepair.control.db.tables import get_utc_now
from corepair.control.demo.hypervisors import send_samples
from corepair.control.inventory.fleet_import.importer import import_fleet
from corepair.control.service import Service
from corepair.formats.fleet_file import serialize_fleet
from corepair.placement.model import VM, Boundary, Fleet, Host, Tier
from corepair.solver.sample_fleet import MANY_ODD_FLAVORS, place_randomly

HISTORY_DURATION = timedelta(days=7)
INITIAL_VM_COUNT = 110

_PRICES: dict[Boundary, str] = {
    "host": "0.018",
    "tenant": "0.022",
    "vm": "0.030",
    "process": "0.048",
}
_TENANTS: dict[str, tuple[Boundary, int]] = {
    "acme": ("tenant", 18),
    "bluefin": ("tenant", 13),
    "cobalt-ci": ("host", 10),
    "dunlin": ("tenant", 10),
    "elm-health": ("vm", 9),
    "fathom": ("tenant", 8),
    "granite-bank": ("process", 3),
    "heron": ("tenant", 7),
    "isotope": ("vm", 7),
    "juniper-labs": ("host", 5),
    "kestrel": ("tenant", 5),
    "larch": ("tenant", 5),
}
"""Each tenant's tier and its relative weight among the requests."""
_ROLES = ("web", "api", "db", "cache", "worker", "build")


def build_demo_hosts() -> dict[str, Host]:
    newer = Host("", 32, 262144, "vm", reserved_cores=2, smt_leaks=False)
    older = Host("", 24, 196608, "vm", reserved_cores=2)
    return {
        f"cmp-{index:02}": replace(shape, name=f"cmp-{index:02}", rack=f"r{index % 4 + 1}")
        for index, shape in enumerate([newer] * 16 + [older] * 4, 1)
    }


def generate_vm_requests(seed: int) -> Iterator[VM]:
    """Yield an infinite sequence of VM requests."""
    rng = random.Random(seed)
    for index in count(1):
        [tenant] = rng.choices(list(_TENANTS), [weight for _, weight in _TENANTS.values()])
        [(vcpus, memory_mb)] = rng.choices(list(MANY_ODD_FLAVORS), list(MANY_ODD_FLAVORS.values()))
        yield VM(f"{rng.choice(_ROLES)}-{index}", tenant, vcpus, memory_mb, _TENANTS[tenant][0])


def create_demo_cloud(service: Service, initial_vms: list[VM], seed: int) -> None:
    """Import `initial_vms`, placed without pairing and backdated by `HISTORY_DURATION`."""
    fleet = Fleet(
        hosts=build_demo_hosts(),
        vms={vm.name: vm for vm in initial_vms},
        tiers={name: Tier(name, name, price=Decimal(price)) for name, price in _PRICES.items()},
        tenants={name: tier for name, (tier, _) in _TENANTS.items()},
    )
    document = serialize_fleet(place_randomly(fleet, seed))
    for vm in document["vms"]:
        del vm["boundary"]  # The VM then follows its tenant's tier.
    start = get_utc_now() - HISTORY_DURATION
    service.store.clock = lambda: start
    try:
        import_fleet(service.store, "demo", json.dumps(document).encode())
    finally:
        service.store.clock = get_utc_now
    send_samples(service, start, get_utc_now())
