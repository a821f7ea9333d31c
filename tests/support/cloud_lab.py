"""Operator and tenant actions on the test cloud."""

import threading
import time
import uuid

import httpx
import uvicorn

from corepair.api.app import create_app
from corepair.control.agents.reports import record_report
from corepair.control.auth.tokens import ensure_first_admin, issue_token
from corepair.control.openstack.execution.executor import execute_plans
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings, Settings
from support.agent_reports import build_report
from support.api_requests import assert_ledger_matches_fleet
from support.cloud import HOSTS
from support.job_fixtures import run_queued_jobs
from support.servers import ADMIN_TOKEN, wait_until

IMAGE, OTHER_IMAGE = (str(uuid.UUID(int=number)) for number in (1, 2))


def wait_for_nova(condition, description="Nova"):
    """Polls at a long interval, because a poll costs Nova more than the awaited operation."""
    return wait_until(lambda: condition() or time.sleep(0.2), description)


class Lab:
    """Runs the service in this process. Syncs and plan execution run only when called."""

    def __init__(self, site, database_url):
        self.site, self.database_url = site, database_url
        self.connection = site.open_connection()
        self.project = self.connection.current_project_id
        self.url = site.urls["corepair"]
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        self.api = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __enter__(self):
        self._reset_cloud()
        settings = Settings(
            database=self.database_url,
            admin_token=ADMIN_TOKEN,
            keystone_url=self.site.urls["keystone"],
            keystone_cache_seconds=0,
        )
        self.service = Service(settings, OpenStackSettings(openstack_cloud="lab"))
        ensure_first_admin(self.service)
        with self.service.database.write() as connection:
            self.site.token_file.write_text(issue_token(connection, "test", "nova", "scheduler")[1])
        self.run_sync()
        self.start_service()
        self._log_start = self.site.nova_log.stat().st_size
        return self

    def __exit__(self, *_):
        self.stop_service()
        self.api.close()
        self.service.close()
        self.connection.close()

    def _reset_cloud(self):
        self.site.break_glass_file.unlink(missing_ok=True)
        for host in self.call_nova("GET", "/os-services?binary=nova-compute")["services"]:
            if host["forced_down"] or host["status"] != "enabled":
                self._restore_host(host)
        for server in self.list_servers():
            self.call_nova("DELETE", f"/servers/{server['id']}")
        wait_for_nova(lambda: not self.list_servers(), "the servers to be deleted")
        for aggregate in self.call_nova("GET", "/os-aggregates")["aggregates"]:
            path = f"/os-aggregates/{aggregate['id']}"
            for host in aggregate["hosts"]:
                self.call_nova("POST", path + "/action", {"remove_host": {"host": host}})
            self.call_nova("DELETE", path)
        for flavor in list(self.connection.compute.flavors(details=False)):
            self.call_nova("DELETE", f"/flavors/{flavor.id}")

    def _restore_host(self, host):
        """Nova accepts a host again only after its start-up has cleaned up evacuated servers."""
        self.site.restart_compute(host["host"])
        self.call_nova(
            "PUT", f"/os-services/{host['id']}", {"forced_down": False, "status": "enabled"}
        )

    def start_service(self):
        port = self.site.ports["corepair"]
        config = uvicorn.Config(create_app(self.service), port=port, log_config=None)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run)
        self._thread.start()
        wait_until(lambda: self._server.started or not self._thread.is_alive(), "the service")
        assert self._server.started

    def stop_service(self):
        self._server.should_exit = True
        self._thread.join()

    # Nova

    def call_nova(self, method, path, body=None, version="2.87"):
        response = self.connection.compute.request(path, method, json=body, microversion=version)
        assert response.ok, response.text
        return response.json() if response.content else None

    def read_nova_log(self):
        return self.site.nova_log.read_bytes()[self._log_start :].decode()

    def list_servers(self):
        page = self.call_nova("GET", "/servers/detail?all_tenants=1")
        servers = page["servers"]
        while "servers_links" in page:
            page = self.call_nova(
                "GET", f"/servers/detail?all_tenants=1&marker={servers[-1]['id']}"
            )
            servers += page["servers"]
        return servers

    def get_server(self, name):
        return self.call_nova("GET", f"/servers/{name}")["server"]

    def get_server_host(self, name):
        return self.get_server(name)["OS-EXT-SRV-ATTR:host"]

    def list_migrations(self, name):
        return self.call_nova("GET", f"/os-migrations?instance_uuid={name}")["migrations"]

    def get_compute_service(self, host):
        return self.call_nova("GET", f"/os-services?binary=nova-compute&host={host}")["services"][0]

    def force_down(self, host):
        self.call_nova(
            "PUT", f"/os-services/{self.get_compute_service(host)['id']}", {"forced_down": True}
        )

    def create_aggregate(self, name, *hosts):
        made = self.call_nova("POST", "/os-aggregates", {"aggregate": {"name": name}})["aggregate"]
        for host in hosts:
            self.call_nova(
                "POST", f"/os-aggregates/{made['id']}/action", {"add_host": {"host": host}}
            )

    def create_flavor(self, vcpus=1, specs=None):
        body = {"name": f"f{vcpus}-{uuid.uuid4().hex[:6]}", "vcpus": vcpus, "ram": 512, "disk": 1}
        flavor = self.call_nova("POST", "/flavors", {"flavor": body})["flavor"]["id"]
        if specs:
            self.call_nova("POST", f"/flavors/{flavor}/os-extra_specs", {"extra_specs": specs})
        return flavor

    def create_server(self, flavor=None, hints=None, **overrides):
        server = {"name": "vm", "imageRef": IMAGE, "networks": "none", **overrides}
        body = {"server": server | {"flavorRef": flavor or self.create_flavor()}}
        body |= {"os:scheduler_hints": hints} if hints else {}
        return self.call_nova("POST", "/servers", body)["server"]["id"]

    def boot_server(self, flavor=None, hints=None, status="ACTIVE", **overrides):
        name = self.create_server(flavor, hints, **overrides)
        assert self.wait_for_stable_status(name) == status, self.get_server(name).get("fault")
        return name

    def wait_for_stable_status(self, name):
        def get_stable_status():
            server = self.get_server(name)
            idle = server["OS-EXT-STS:task_state"] is None and server["status"] != "BUILD"
            return (idle or server["status"] == "ERROR") and server["status"]

        return wait_for_nova(get_stable_status, f"server {name}")

    def run_action(self, name, action, body=None, status="ACTIVE"):
        self.call_nova("POST", f"/servers/{name}/action", {action: body})
        wait_for_nova(
            lambda: self.wait_for_stable_status(name) in (status, "ERROR"), f"{action} of {name}"
        )
        assert self.get_server(name)["status"] == status

    def evacuate_server(self, name):
        self.force_down(self.get_server_host(name))
        self.call_nova("POST", f"/servers/{name}/action", {"evacuate": {}})

        def has_ended():
            found = [
                migration
                for migration in self.list_migrations(name)
                if migration["migration_type"] == "evacuation"
            ]
            return found[0]["status"] in ("done", "error", "failed")

        wait_for_nova(has_ended, "the evacuation")

    # corepair

    def run_sync(self, full=False):
        return sync_cloud(self.service, full)

    def report_measurements(self, *hosts):
        """What an agent would report of a host with core scheduling."""
        for name in hosts:
            record_report(self.service, name, build_report(smt_leaks=True))

    def adopt_hosts(self, *hosts):
        self.report_measurements(*hosts or HOSTS)
        response = self.api.post("/v1/adoptions", json={"hosts": hosts or HOSTS})
        assert response.is_success, response.text

    def assign_tier(self, tier):
        assert self.api.put(f"/v1/tenants/{self.project}", json={"tier": tier}).is_success

    def get_vm(self, name):
        with self.service.store.open_view() as live:
            return live.vms.get(name)

    def get_cores_used(self):
        with self.service.store.open_view() as live:
            loads = live.cluster_state.occupancy.loads
            return {name: load.shared.cores for name, load in loads.items() if load.shared.cores}

    def propose_plan(self, goal, **overrides):
        job = self.api.post("/v1/plans", json={"goal": goal, "n_plus_one": False, **overrides})
        assert job.is_success, job.text
        run_queued_jobs(self.service)
        job = self.api.get(f"/v1/jobs/{job.json()['id']}").json()
        assert job["state"] == "succeeded", job
        return self.read_plan(job["result"]["plan"])

    def read_plan(self, number):
        plan = self.api.get(f"/v1/plans/{number}").json()
        return plan | {"all": [move for wave in plan["waves"] for move in wave]}

    def review_plan(self, plan, verb, **body):
        response = self.api.post(f"/v1/plans/{plan['id']}/{verb}", json=body)
        assert response.is_success, response.text

    def execute_plan(self, plan, until=None):
        """Runs until `until` holds, by default until the plan has ended and no move is running."""

        def advance_plan():
            execute_plans(self.service)
            now = self.read_plan(plan["id"])
            ended = now["state"] != "running" and not now["progress"]["running"]
            return (until(now) if until else ended) and now

        return wait_for_nova(advance_plan, f"plan {plan['id']}")

    def assert_matches_nova(self):
        """After one incremental sync, the VMs and their allocations equal Nova's."""
        assert not self.run_sync().full
        in_nova = {
            server["id"]: ((host,), server["flavor"]["vcpus"])
            for server in self.list_servers()
            if (host := server["OS-EXT-SRV-ATTR:host"])
        }
        with self.service.store.open_view() as live:
            placed = [vm for vm in live.vms.values() if vm.hosts]
        assert {vm.id: (vm.hosts, vm.spec.vcpus) for vm in placed} == in_nova
        assert not [vm for vm in placed if vm.state == "held" or vm.move]
        assert_ledger_matches_fleet(self.service)
