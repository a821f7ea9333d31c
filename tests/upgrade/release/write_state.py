"""Usage: write_state.py DATABASE_URL OUTPUT_DIRECTORY CLOUD_URL. Runs on the released code.

Fills a database through the released service, writes the released file formats, and records the
response of every GET route in OUTPUT_DIRECTORY/state.json.
"""

import json
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import httpx
import requests
from clients import create_adviser, create_daemon, run_agent_command

from corepair.agents.nova.protocol import Question
from corepair.agents.protocol import Sample
from corepair.control.jobs.runner import run_queued
from corepair.control.service import Service
from corepair.control.settings import Settings
from support.agents import report
from support.hypervisor import Hypervisor, TableKernel
from support.needs import COREPAIR
from support.servers import Server

DATABASE_URL, OUTPUT_DIRECTORY, CLOUD_URL = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
HOUR_START = datetime.now(UTC).replace(minute=0, second=0, microsecond=0)
WHATIF_BODIES = {
    "fit": {"vms": [{"vcpus": 2, "memory_mb": 4096}], "rebalance": True},
    "throughput": {},
    "compare": {"price_per_host": 14000},
    "failure": {"k": 1},
    "grow": {"percent": 3, "months": 2},
    "modes": {},
    "advise": {},
    "scenarios": {"scenarios": [{"name": "dense", "changes": [{"set_hosts": {"cpu_ratio": 2}}]}]},
}


class CloudProxy(BaseHTTPRequestHandler):
    """Adds what the release needs of Nova: a Date header, and GET /os-availability-zone."""

    def do_GET(self):
        status, content = 200, b"{}"
        if "os-availability-zone" not in self.path:
            response = requests.get(CLOUD_URL + self.path, timeout=60)
            proxy_url = f"http://127.0.0.1:{self.server.server_port}"
            status, content = response.status_code, response.text.replace(CLOUD_URL, proxy_url)
            content = content.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def start_cloud_proxy():
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), CloudProxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    clouds = Path(os.environ["OS_CLIENT_CONFIG_FILE"]).read_text()
    path = OUTPUT_DIRECTORY / "clouds.yaml"
    path.write_text(clouds.replace(CLOUD_URL, f"http://127.0.0.1:{proxy.server_port}"))
    os.environ["OS_CLIENT_CONFIG_FILE"] = str(path)


def build_headers(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def call_api(method, path, body=None, token=None):
    response = server.client.request(method, path, json=body, headers=build_headers(token))
    assert response.is_success, f"{method} {path}: {response.text}"
    return response.json() if response.content else None


def run_job(path, body):
    job_id = call_api("POST", path, body)["id"]
    run_queued(worker_service)
    job = call_api("GET", f"/v1/jobs/{job_id}")
    assert job["state"] == "succeeded", job
    return job


def get_past_time(hours):
    return HOUR_START - timedelta(hours=hours)


def build_vm(name, tenant, vcpus=1, **fields):
    return {"name": name, "tenant": tenant, "vcpus": vcpus, "memory_mb": 1024, **fields}


def build_sample(vm_id, hours_ago, cpu_minutes, isolation="enforced"):
    start = get_past_time(hours_ago).timestamp() + 600
    cpu_ns = cpu_minutes * 60 * 10**9
    return Sample(vm_id, start, start + 1800, isolation, "vm", False, cpu_ns, cpu_ns // 10, 0)


def load_fleet():
    shape = {"cores": 16, "memory_mb": 65536, "boundary": "vm"}
    hosts = [
        shape | {"name": "cmp", "count": 4, "zone": "east", "rack": "r1", "traits": ["SSD"]},
        shape | {"name": "edge", "count": 2, "zone": "edge", "migration_domain": "edge"},
        shape | {"name": "spare", "cpu_ratio": 2.5, "dedicated_cores": 2, "reserved_cores": 1},
    ]
    vms = [
        build_vm("web", "acme", count=3, host="cmp-1"),
        build_vm("db", "globex", 3, host="cmp-2", group="db", traits=["SSD"], utilization=0.25),
        build_vm("mover", "acme", 2, host="cmp-2"),
        build_vm("stopped", "initech", host="cmp-3", movable=False),
        build_vm("deleted", "initech", host="cmp-3"),
        build_vm("unplaced", "acme", zone="east"),
    ]
    groups = [{"name": "db", "policy": "anti-affinity"}]
    call_api("PUT", "/v1/tiers/gold", {"boundary": "vm", "price": "3600.5", "public": True})
    call_api("PUT", "/v1/tiers/tenant", {"boundary": "tenant", "price": "1800"})
    call_api("PUT", "/v1/tiers/retired", {"boundary": "host"})
    call_api("DELETE", "/v1/tiers/retired")
    call_api("PUT", "/v1/tenants/acme", {"tier": "tenant"})
    call_api("PUT", "/v1/tenants/globex", {"tier": "gold"})
    call_api("POST", "/v1/fleet", {"hosts": hosts, "vms": vms, "groups": groups})
    call_api("PUT", "/v1/hosts/spare/maintenance", {})
    call_api("PUT", "/v1/vms/stopped/state", {"state": "stopped"})
    call_api("DELETE", "/v1/vms/deleted")
    backdated = {"effective_at": get_past_time(72).isoformat()}
    observed = [
        build_vm(f"sampled-{n}", "globex", id=f"sampled-{n}", host=f"edge-{n}", movable=False)
        for n in (1, 2)
    ]
    call_api("POST", "/v1/observations", {"vms": [vm | backdated for vm in observed]})


def issue_tokens():
    bodies = {role: {"role": role} for role in ("admin", "reader", "scheduler")}
    bodies |= {"tenant": {"role": "tenant", "tenant": "acme"}, "revoked": {"role": "admin"}}
    issued = {
        name: call_api("POST", "/v1/tokens", body | {"name": name}) for name, body in bodies.items()
    }
    call_api("DELETE", f"/v1/tokens/{issued['revoked']['id']}")
    tokens = {name: each["token"] for name, each in issued.items()}
    return tokens | {"enrolment": call_api("POST", "/v1/enrolments", {"hosts": 20})["token"]}


def enrol_agents(tokens):
    """edge-1 and edge-2 run the agent. Each spool holds one delivered batch, whose
    acknowledgement was lost, and one undelivered batch: 6 and 12 minutes of CPU time."""
    for host in ("cmp-1", "cmp-2", "cmp-3", "cmp-4", "nova-1", "nova-2"):
        token = call_api("POST", "/v1/agent/enrolment", {"host": host}, tokens["enrolment"])[
            "token"
        ]
        call_api("POST", "/v1/agent/report", asdict(report(cores=16)), token)
        tokens["agent"] = token
    call_api("POST", "/v1/adoptions", {"hosts": ["nova-1"], "override": True})
    os.environ["COREPAIR_ENROLMENT_TOKEN"] = tokens["enrolment"]
    for number in (1, 2):
        host, vm_id = f"edge-{number}", f"sampled-{number}"
        root = Hypervisor(OUTPUT_DIRECTORY / host, TableKernel()).root
        run_agent_command(root, "enrol", "--server", server.url, "--host", host)
        daemon = create_daemon(root)
        daemon.link.fetch_policy(wait_s=0)
        daemon.link.send_report(daemon.run_pass())
        daemon.spool.add([build_sample(vm_id, 30, 3), build_sample(vm_id, 29, 3, "violated")])
        daemon.link.send_samples()
        daemon.spool.add([build_sample(vm_id, 6, 6)])
        _, delivery = daemon.spool.next_delivery()
        call_api("POST", "/v1/agent/samples", delivery, daemon.state.credentials().token)
        daemon.spool.add([build_sample(vm_id, 5, 12)])


def start_plan():
    """Of the plan's three moves, one is done, one is running and one is waiting."""
    call_api("PUT", "/v1/hosts/cmp-1/maintenance", {})
    plan_id = run_job("/v1/plans", {"goal": "drain", "hosts": ["cmp-1"]})["result"]["plan"]
    path = f"/v1/plans/{plan_id}"
    call_api("POST", f"{path}/approve", {"executor": "manual"})
    (move,) = call_api("POST", f"{path}/moves", {"limit": 1})["moves"]
    call_api("PUT", f"{path}/moves/{move['position']}", {"state": "done"})
    call_api("POST", f"{path}/moves", {"limit": 1})
    return plan_id


def submit_whatif_job(question, fleet=None):
    body = WHATIF_BODIES[question] | {"fleet": fleet, "time_limit": 1}
    return call_api("POST", f"/v1/whatif/{question}", body)["id"]


def queue_jobs():
    fleet_text = (OUTPUT_DIRECTORY / "fleet.yaml").read_text()
    job_ids = [
        call_api("POST", "/v1/packings", {"apply": True})["id"],
        call_api("POST", "/v1/plans", {"goal": "pair", "time_limit": 1})["id"],
        call_api("POST", "/v1/openstack/syncs", {"full": False})["id"],
        submit_whatif_job("modes", fleet_text),
        *map(submit_whatif_job, WHATIF_BODIES),
    ]
    kinds = {call_api("GET", f"/v1/jobs/{job_id}")["kind"] for job_id in job_ids}
    kind_modules = Path(sys.modules["corepair.control.jobs"].__file__).parent.glob(
        "kinds/[a-z]*.py"
    )
    assert kinds == {path.stem for path in kind_modules}, kinds
    return job_ids


def run_command(*arguments):
    environment = os.environ | {"COREPAIR_SERVER": server.url, "COREPAIR_TOKEN": server.token}
    command = [*COREPAIR, *arguments]
    subprocess.run(command, env=environment, cwd=OUTPUT_DIRECTORY, check=True)


def record_responses(tokens, plan_ids, report_id, periods):
    """Fails unless every GET route in the release's OpenAPI document is recorded."""
    path_values = {
        "/v1/vms/{name}": [vm["id"] for vm in call_api("GET", "/v1/vms")["items"]],
        "/v1/hosts/{name}": ["cmp-1", "edge-1", "spare", "nova-1", "nova-2"],
        "/v1/groups/{name}": ["db"],
        "/v1/tiers/{name}": ["gold", "retired"],
        "/v1/tenants/{name}": ["acme", "globex"],
        "/v1/agents/{host}": ["edge-1", "nova-2"],
        "/v1/jobs/{id}": [job["id"] for job in call_api("GET", "/v1/jobs")["items"]],
        "/v1/whatif/reports/{id}": [report_id],
    } | {f"/v1/plans/{{id}}{suffix}": plan_ids for suffix in ("", "/progress", "/stale-moves")}
    queries = {
        "/v1/reports/billing": [period | {"vms": "true"} for period in periods.values()],
        "/v1/reports/billing/reconciliation/nova": [periods["closed"]],
        "/v1/audit": [{"limit": 1000}],
        "/v1/ledger": [{"limit": 1000}],
    }
    tenant_routes = ("/v1/whoami", "/v1/vms", "/v1/tiers", "/v1/reports/billing")
    responses = []
    for route, operations in call_api("GET", "/openapi.json")["paths"].items():
        if "get" not in operations:
            continue
        paths = [route]
        if "{" in route:
            paths = [route.format(name=each, host=each, id=each) for each in path_values[route]]
        roles = ["agent"] if route == "/v1/agent/policy" else ["admin"]
        roles += ["tenant"] * (route in tenant_routes)
        for path in paths:
            for query in queries.get(route, [{}]):
                for role in roles:
                    url = f"{path}?{urlencode(query)}".rstrip("?")
                    response = server.client.get(url, headers=build_headers(tokens[role]))
                    assert response.status_code == 200, f"GET {url}: {response.text}"
                    body = response.text if route == "/metrics" else response.json()
                    responses.append({"route": route, "url": url, "role": role, "body": body})
    return responses


def write_state():
    load_fleet()
    run_job("/v1/openstack/syncs", {})
    tokens = issue_tokens()
    enrol_agents(tokens)
    hold = {"hold": True, "hold_seconds": 86400, "candidates": ["cmp-3"]}
    call_api("POST", "/v1/vms", build_vm("held", "acme", **hold))
    move_target = call_api("POST", "/v1/vms/mover/move", {"candidates": ["cmp-4"]})["move"]["host"]
    adviser = create_adviser(
        server.url, tokens["scheduler"], OUTPUT_DIRECTORY / "filter-cache.json"
    )
    assert adviser.answer(Question("booting", "acme", 1, 1024, {"cell": ["nova-1"]})).held
    adviser.cache.refresh(adviser._client(), 60, 0)

    run_command("fleet", "export", "--output", "fleet.yaml")
    plan_ids = [start_plan(), run_job("/v1/plans", {"goal": "consolidate"})["result"]["plan"]]
    report_id = submit_whatif_job("failure")
    run_queued(worker_service)
    end = datetime.now(UTC).replace(microsecond=0)
    periods = {"closed": (get_past_time(96), end), "spool": (get_past_time(7), get_past_time(3))}
    time.sleep(1)
    periods["open"] = (end, end + timedelta(seconds=1))
    periods = {
        name: {"start": start.isoformat(), "end": end.isoformat()}
        for name, (start, end) in periods.items()
    }
    call_api("POST", "/v1/billing/periods", periods["closed"])
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        pattern = r'type="hidden" name="(\w+)" value="([^"]*)"'
        form = dict(re.findall(pattern, browser.get("/ui/sign-in").text))
        response = browser.post("/ui/sign-in", data=form | {"token": tokens["reader"]})
        assert response.status_code == 303, response.text
        cookies = dict(browser.cookies)
    job_ids = queue_jobs()
    run_command("database", "backup", "released.backup", "--database", DATABASE_URL)
    return {
        "tokens": tokens,
        "cookies": cookies,
        "periods": periods,
        "move_target": move_target,
        "running_plan_id": plan_ids[0],
        "queued_job_ids": job_ids,
        "responses": record_responses(tokens, plan_ids, report_id, periods),
        "openapi": call_api("GET", "/openapi.json"),
    }


if __name__ == "__main__":
    start_cloud_proxy()
    server = Server(DATABASE_URL, OUTPUT_DIRECTORY).start()
    try:
        worker_service = Service(Settings(database=DATABASE_URL))
        (OUTPUT_DIRECTORY / "state.json").write_text(json.dumps(write_state()))
    finally:
        server.stop()
