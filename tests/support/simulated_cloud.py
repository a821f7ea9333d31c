"""The reads of Nova and Placement, served from memory: for clouds too large or broken to start.

Servers and hypervisors have every field that Nova 34 sends, so that decoding costs what it would.
"""

import json
import threading
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

PAGE = 1000
HOST = "OS-EXT-SRV-ATTR:host"
FEATURES = [f"feature_{number}" for number in range(120)]
TRAITS = [f"{kind}_{number}" for kind in ("HW_CPU_X86", "COMPUTE_DRIVER") for number in range(35)]


def format_timestamp(ago_seconds=0, now=None):
    now = now or datetime.now(UTC)
    return (now - timedelta(seconds=ago_seconds)).strftime("%Y-%m-%dT%H:%M:%S")


class SimulatedCloud:
    """A context manager. `hosts`, `servers`, `groups` and the rest may be changed while it runs."""

    def __init__(self, version="2.100"):
        self.version = version
        self.hosts, self.servers, self.migrations = {}, {}, []
        self.groups, self.aggregates = [], []
        self.actions = {}
        """Each server's, the newest first."""
        self.flavors = []
        """In the order of their database keys."""
        self.clock = lambda: datetime.now(UTC)
        self.silent = set()
        """The hosts of a cell that is down."""
        self.unlisted = set()
        """Servers that exist and that lists leave out."""
        self.unmapped = set()
        """Hosts with no cell mapping, whose hypervisors Nova drops after paging."""
        self.conductors = [{"state": "up", "lag_seconds": 0}]
        self.disks_per_host, self.devices_per_host = 1, 0
        """The providers of disk that each host can use, and its child providers."""
        self.requests = []
        self.after_listing = lambda: None
        self.on_action = lambda server, body: (202, {})
        self._providers = {}

    def __enter__(self):
        cloud = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                url = urlsplit(self.path)
                cloud.requests.append(f"{self.command} {self.path}")
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                parts, query = url.path.strip("/").split("/"), dict(parse_qsl(url.query))
                if self.command == "GET":
                    status, body = cloud.handle_request(parts, query)
                else:
                    status, body = cloud.on_action(parts[3], json.loads(sent or "null"))
                content = json.dumps(body).encode()
                self.send_response_only(status)  # uWSGI sends no Date header.
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_PUT = do_DELETE = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def write_clouds_file(self, path):
        cloud = {
            "auth_type": "none",
            "compute_endpoint_override": f"{self.url}/compute/v2.1",
            "placement_endpoint_override": f"{self.url}/placement",
        }
        path.write_text(json.dumps({"clouds": {"simulated": cloud}}))
        return str(path)

    def add_host(self, name, vcpus=8, threads=2, node=None, model="Skylake", **overrides):
        def build_inventory(total, reserved=0, ratio=1.0):
            limits = {"min_unit": 1, "max_unit": total, "step_size": 1}
            return {"total": total, "reserved": reserved, "allocation_ratio": ratio, **limits}

        inventories = {
            "VCPU": build_inventory(
                vcpus, overrides.get("reserved", 0), overrides.get("ratio", 1.0)
            ),
            "MEMORY_MB": build_inventory(4096 * max(vcpus, 1), 512),
            "DISK_GB": build_inventory(2000),
        } | ({"PCPU": build_inventory(overrides["pcpus"])} if "pcpus" in overrides else {})
        topology = {"cells": 1, "sockets": 1, "cores": vcpus // (threads or 1), "threads": threads}
        sizes = "vcpus memory_mb local_gb vcpus_used memory_mb_used local_gb_used free_ram_mb"
        sizes += " free_disk_gb current_workload running_vms disk_available_least"
        hypervisor = dict.fromkeys(sizes.split(), 0) | {
            "id": str(uuid.uuid4()),
            "hypervisor_hostname": node or name,
            "hypervisor_type": overrides.get("kind", "QEMU"),
            "hypervisor_version": 9000000,
            "state": "up",
            "status": "enabled",
            "host_ip": "127.0.0.1",
            "service": {"id": str(uuid.uuid4()), "host": name, "disabled_reason": None},
            "cpu_info": {"arch": "x86_64", "model": model, "features": FEATURES}
            | ({"topology": topology} if threads else {}),
        }
        service = hypervisor["service"] | {"status": "enabled", "state": "up", "zone": "nova"}
        self.hosts[name] = self._providers[hypervisor["id"]] = {
            "hypervisor": hypervisor,
            "service": service | {"binary": "nova-compute", "updated_at": format_timestamp()},
            "inventories": inventories,
            "traits": TRAITS,
            "allocations": {},
        }
        return self.hosts[name]

    def add_server(self, host, vcpus=1, project="acme", specs=None, hints=None, name=None, age=0):
        name = name or str(uuid.uuid4())
        links = [
            {"rel": rel, "href": f"http://nova/servers/{name}"} for rel in ("self", "bookmark")
        ]
        port = {"version": 4, "addr": "192.0.2.1", "OS-EXT-IPS:type": "fixed"}
        blanks = "accessIPv4 accessIPv6 config_drive key_name locked_reason description"
        blanks += " trusted_image_certificates OS-SRV-USG:terminated_at"
        attributes = "instance_name hypervisor_hostname hostname kernel_id ramdisk_id launch_index"
        attributes += " reservation_id root_device_name user_data"
        self.servers[name] = dict.fromkeys(blanks.split()) | {
            **{f"OS-EXT-SRV-ATTR:{key}": name[:18] for key in attributes.split()},
            "id": name,
            "name": f"server-{name[:8]}",
            "status": "ACTIVE",
            "tenant_id": project,
            "user_id": name,
            "hostId": name + name[:20],
            "metadata": {"role": "web"},
            "image": {"id": name, "links": links[1:]},
            "flavor": {"vcpus": vcpus, "ram": 1024 * vcpus, "disk": 20, "ephemeral": 0, "swap": 0}
            | {"original_name": f"m{vcpus}", "extra_specs": specs or {}},
            "created": format_timestamp(age) + "Z",
            "updated": format_timestamp(age) + "Z",
            "addresses": {"private": [port | {"OS-EXT-IPS-MAC:mac_addr": "fa:16:3e:00:00:01"}]},
            "links": links,
            "security_groups": [{"name": "default"}],
            "os-extended-volumes:volumes_attached": [{"id": name, "delete_on_termination": True}],
            "tags": [],
            "progress": 0,
            "locked": False,
            "host_status": "UP",
            "OS-DCF:diskConfig": "MANUAL",
            "OS-EXT-AZ:availability_zone": "nova",
            "OS-SRV-USG:launched_at": format_timestamp(age) + ".000000",
            "OS-EXT-STS:vm_state": "active",
            "OS-EXT-STS:task_state": None,
            "OS-EXT-STS:power_state": 1,
            HOST: host,
        }
        if self.version == "2.100":
            self.servers[name] |= {"scheduler_hints": hints or {}, "pinned_availability_zone": None}
        return name

    def update_server(self, name, **changes):
        for key, value in changes.items():
            prefix = {"host": "OS-EXT-SRV-ATTR:", "status": ""}.get(key, "OS-EXT-STS:")
            self.servers[name][prefix + key] = value
        self.servers[name]["updated"] = format_timestamp(now=self.clock()) + "Z"

    def delete_server(self, name):
        self.update_server(name, status="DELETED", vm_state="deleted")

    def add_migration(self, name, target, status="running"):
        migration = {
            "id": len(self.migrations) + 1,
            "uuid": str(uuid.uuid4()),
            "instance_uuid": name,
            "migration_type": "live-migration",
            "status": status,
            "created_at": format_timestamp(),
            "source_compute": self.servers[name][HOST],
            "dest_compute": target,
            "dest_node": target,
        }
        self.migrations.append(migration)
        return migration

    def handle_request(self, parts, query):
        match parts:
            case ["compute", "v2.1"] | ["placement"]:
                low, high = ("2.1", self.version) if parts[0] == "compute" else ("1.0", "1.39")
                links = [{"rel": "self", "href": "/".join([self.url, *parts])}]
                version = {"id": f"v{low}", "status": "CURRENT", "links": links}
                return 200, {"versions": [version | {"min_version": low, "max_version": high}]}
            case ["placement", "allocation_candidates"]:
                return 200, {"allocation_requests": [{}] * len(self.hosts) * self.disks_per_host}
            case ["placement", "resource_providers"]:
                providers = [{"root_provider_uuid": root} for root in self._providers]
                return 200, {"resource_providers": providers * (1 + self.devices_per_host)}
            case ["placement", "resource_providers", provider, part]:
                return 200, {part: self._providers[provider][part]}
            case [_, _, "os-services"] if query.get("binary") == "nova-conductor":
                return 200, {
                    "services": [
                        {
                            "state": conductor["state"],
                            "updated_at": format_timestamp(conductor["lag_seconds"], self.clock()),
                        }
                        for conductor in self.conductors
                    ]
                }
            case [_, _, "os-services"]:
                services = [
                    {"host": name, "status": "UNKNOWN"} if name in self.silent else host["service"]
                    for name, host in self.hosts.items()
                ]
                return 200, {"services": services}
            case [_, _, "os-hypervisors" | "os-server-groups", *_] if self.silent:
                return 500, {"computeFault": {"message": "Unexpected API Error"}}
            case [_, _, "os-hypervisors", "detail"]:
                return self._list_hypervisors(query)
            case [_, _, "servers", "detail"]:
                page = _build_page("servers", self._list_servers(query), query)
                page = json.loads(json.dumps(page))
                self.after_listing()
                return page
            case [_, _, "servers", name]:
                server = self.servers.get(name)
                if server is None or server["status"] == "DELETED":
                    return 404, {"itemNotFound": {"message": "Instance could not be found."}}
                if server[HOST] in self.silent:
                    server = {"id": name, "status": "UNKNOWN"}
                return 200, {"server": server}
            case [_, _, "servers", name, "os-instance-actions"]:
                return self._list_actions(name, query)
            case [_, _, "servers", name, "os-instance-actions", request_id]:
                for action in self.actions.get(name, []):
                    if action["request_id"] == request_id:
                        return 200, {"instanceAction": action}
            case [_, _, "os-migrations"]:
                return self._list_migrations(query)
            case [_, _, "os-server-groups"]:
                return 200, {"server_groups": self.groups[int(query["offset"]) :][:PAGE]}
            case [_, _, "os-server-groups", group_id]:
                for group in self.groups:
                    if group["id"] == group_id:
                        return 200, {"server_group": group}
            case [_, _, "os-aggregates"]:
                return 200, {"aggregates": self.aggregates}
            case [_, _, "flavors", "detail"]:
                return 200, {"flavors": self.flavors}
        return 404, {}

    def _list_hypervisors(self, query):
        def is_mapped(hypervisor):
            return hypervisor["service"]["host"] not in self.unmapped

        hypervisors = [host["hypervisor"] for host in self.hosts.values()]
        if pattern := query.get("hypervisor_hostname_pattern"):
            matches = [node for node in hypervisors if pattern in node["hypervisor_hostname"]]
            return 200, {"hypervisors": list(filter(is_mapped, matches))}
        return _build_page("hypervisors", hypervisors, query, is_mapped)

    def _list_actions(self, name, query):
        """A deleted server keeps its actions until it is archived."""
        if name not in self.servers:
            return 404, {"itemNotFound": {"message": "Instance could not be found."}}
        actions = [
            {key: value for key, value in action.items() if key != "events"}
            for action in self.actions.get(name, [])
            if action.get("updated_at", action["start_time"]) >= query.get("changes-since", "")[:19]
        ]
        return 200, {"instanceActions": actions}

    def _list_migrations(self, query):
        """Nova deletes a server's migrations with it."""
        filters = {key: query[key] for key in ("instance_uuid", "migration_type") if key in query}
        migrations = [
            migration
            for migration in self.migrations
            if filters.items() <= migration.items()
            and self.servers.get(migration["instance_uuid"], {}).get("status") != "DELETED"
        ]
        return 200, {"migrations": migrations}

    def _list_servers(self, query):
        since, status = query.get("changes-since"), query.get("status", "ACTIVE")
        return [
            server
            for name, server in self.servers.items()
            if name not in self.unlisted
            and server[HOST] not in self.silent
            and (server["updated"] >= since if since else server["status"] == status)
        ]


def _build_page(key, items, query, is_visible=None):
    start = [item["id"] for item in items].index(query["marker"]) + 1 if "marker" in query else 0
    body = {key: (page := list(filter(is_visible, items[start : start + PAGE])))}
    if len(page) == PAGE:
        body[key + "_links"] = [{"rel": "next", "href": f"http://nova/?marker={page[-1]['id']}"}]
    return 200, body
