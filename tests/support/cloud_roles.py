"""The WSGI file of one service of the test cloud. LAB_ROLE names it, and LAB_DIRECTORY its files.

Nova's worker also runs the conductor, scheduler and computes: the fake RPC transport is in-process.
"""

import json
import os
import re
import threading
import time
import uuid
from pathlib import Path

ROLE, LAB_DIRECTORY = os.environ["LAB_ROLE"], Path(os.environ["LAB_DIRECTORY"])
PLAN = json.loads((LAB_DIRECTORY / "plan.json").read_text())
PORTS = PLAN["ports"]
computes = {}


def serve_stubs():
    from cheroot import wsgi

    server = wsgi.Server(("127.0.0.1", PORTS["stubs"]), serve_glance_and_neutron, numthreads=12)
    server.prepare()
    threading.Thread(target=server.serve, daemon=True).start()


def wait_for_file(name):
    while not (LAB_DIRECTORY / name).exists():
        time.sleep(0.1)


def serve_glance_and_neutron(environ, start_response):
    """The few calls that Nova makes to them for servers without NICs."""
    path, status = environ["PATH_INFO"].rstrip("/"), "200 OK"
    image = {
        "id": path[-36:],
        "name": "image",
        "status": "active",
        "size": 1,
        "min_disk": 0,
        "min_ram": 0,
        "disk_format": "raw",
        "container_format": "bare",
        "tags": [],
        "visibility": "public",
        "created_at": "2026-01-01T00:00:00Z",
        "updated_at": "2026-01-01T00:00:00Z",
    }
    if version := {"/image": "v2", "/network": "v2.0"}.get(path):
        link = {"rel": "self", "href": f"http://127.0.0.1:{PORTS['stubs']}{path}/{version}/"}
        body = {"versions": [{"id": "v2.0", "status": "CURRENT", "links": [link]}]}
    elif path == "/image/v2/schemas/image":
        body = {"name": "image", "links": [], "properties": {key: {} for key in image}}
        body["additionalProperties"] = {"type": "string"}
    elif path.startswith("/image/v2/images"):
        body = image | ({"id": str(uuid.uuid4())} if path.endswith("images") else {})
    elif path == "/network/v2.0/extensions":
        body = {"extensions": [{"alias": "binding-extended", "name": "Port Bindings Extended"}]}
    elif match := re.fullmatch(r"/network/v2.0/([a-z-]+)", path):
        body = {match[1].replace("-", "_"): []}
    else:
        status, body = "404 Not Found", {}
    environ["wsgi.input"].read()
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(body).encode()]


def load_keystone():
    from keystone.cmd import cli

    url = f"http://127.0.0.1:{PORTS['keystone']}/v3"
    owner = ["--keystone-user", str(os.getuid()), "--keystone-group", str(os.getgid())]
    bootstrap = {"password": "lab", "region-id": "R1", "public-url": url, "internal-url": url}
    for command in (
        ["db_sync"],
        ["fernet_setup", *owner],
        ["bootstrap", *(f"--bootstrap-{key}={value}" for key, value in bootstrap.items())],
    ):
        # Each needs a configuration of its own, and forking saves importing Keystone again.
        if (child := os.fork()) == 0:
            cli.main(
                ["keystone-manage", "--config-file", str(LAB_DIRECTORY / "keystone.conf"), *command]
            )
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, command
    from keystone.wsgi.api import application

    return application


def load_placement():
    from placement.wsgi.api import application

    serve_stubs()
    return application


def build_hypervisor_class():
    """Four cores of two threads. A server's metadata selects the fault to inject."""
    from nova import exception
    from nova.virt import fake

    class Hypervisor(fake.SameHostColdMigrateDriver):
        vcpus, memory_mb, local_gb = 8, 65536, 1000

        def init_host(self, host):
            super().init_host(host)
            self._set_nodes([f"{host.upper()}.example.org"])

        def get_available_resource(self, nodename):
            topology = {"cells": 1, "sockets": 1, "cores": 4, "threads": 2}
            cpu = {"arch": "x86_64", "model": "Skylake", "features": [], "topology": topology}
            return super().get_available_resource(nodename) | {"cpu_info": json.dumps(cpu)}

        def spawn(self, context, instance, *args, **kwargs):
            failed = LAB_DIRECTORY / f"failed-{instance.uuid}"
            if "fail_first_spawn" in instance.metadata and not failed.exists():
                failed.write_text(self._host)
                raise RuntimeError("the spawn fails, as asked")
            super().spawn(context, instance, *args, **kwargs)

        def check_can_live_migrate_destination(self, context, instance, *args, **kwargs):
            if self._host in instance.metadata.get("incompatible_hosts", "").split():
                raise exception.InvalidCPUInfo(reason="the CPU differs, as asked")
            return super().check_can_live_migrate_destination(context, instance, *args, **kwargs)

        def live_migration(self, context, instance, dest, finish, recover, block=False, data=None):
            if "migrate_after" in instance.metadata:
                wait_for_file(instance.metadata["migrate_after"])
            if "fail_migration" in instance.metadata:
                recover(context, instance, dest, data)
            else:
                finish(context, instance, dest, block, data)

        def post_live_migration(self, context, instance, block_device_info, migrate_data=None):
            self.destroy(context, instance, None, block_device_info)

        def post_live_migration_at_destination(self, context, instance, *args, **kwargs):
            super().spawn(context, instance, None, [], None, {})

    return Hypervisor


def load_nova():
    from nova import monkey_patch

    monkey_patch.patch(backend="threading")
    from oslo_utils import netutils

    netutils.get_my_ipv4 = lambda: "127.0.0.1"  # It would ask for the route to a public address.
    from nova import context, objects, rpc, service
    from nova.api.openstack import wsgi_app
    from nova.conf import CONF
    from nova.db import migration
    from nova.virt import fake

    wsgi_app.init_global_data(wsgi_app._get_config_files(), "osapi_compute", "nova-api")
    admin = context.get_admin_context()
    migration.db_sync(database="api")
    for name, cell_id in (("nova_cell0", objects.CellMapping.CELL0_UUID), ("nova", uuid.uuid4())):
        cell = objects.CellMapping(
            admin,
            uuid=str(cell_id),
            name=name,
            transport_url=CONF.transport_url,
            database_connection=f"{CONF.database.connection.rpartition('/')[0]}/{name}",
        )
        cell.create()
        with context.target_cell(admin, cell) as in_cell:
            migration.db_sync(database="main", context=in_cell)
    rpc.create_transport = lambda url: (
        rpc.TRANSPORT
    )  # Fake transports deliver messages only within one shared object.
    fake.Hypervisor = build_hypervisor_class()
    wait_for_file("catalog.ready")
    for name in ("conductor", "scheduler"):
        service.Service.create(host="controller", binary=f"nova-{name}", topic=name).start()
    for host in PLAN["hosts"]:
        topics = {"topic": "compute", "topic_alt": "compute-alt"}
        computes[host] = service.Service.create(host=host, binary="nova-compute", **topics)
        computes[host].start()
    objects.host_mapping.discover_hosts(admin)
    threading.Thread(target=handle_restart_requests, daemon=True).start()
    return wsgi_app.init_application("osapi_compute", "nova-api")


def clean_up_after_evacuations(manager):
    """The part of a compute service's start that lets its host be forced up again."""
    from nova import context

    admin = context.get_admin_context()
    manager._destroy_evacuated_instances(admin, manager._get_nodes(admin))


def handle_restart_requests():
    while True:
        time.sleep(0.1)
        for host, compute in computes.items():
            if (request := LAB_DIRECTORY / f"{host}.restart").exists():
                clean_up_after_evacuations(compute.manager)
                request.unlink()


application = {"keystone": load_keystone, "placement": load_placement, "nova": load_nova}[ROLE]()
(LAB_DIRECTORY / f"{ROLE}.ready").touch()
