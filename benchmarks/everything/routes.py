"""Each route once, over HTTP, in an order in which every call succeeds."""

import json
import time
import uuid
from dataclasses import asdict
from functools import partial

import httpx

from benchmarks.everything.environment import SCENARIOS, Environment, Server
from benchmarks.everything.stopwatch import Stopwatch
from corepair.agents.node.policy import parse_policy
from corepair.agents.protocol import Sample, SampleBatch, SampleDelivery
from corepair.placement.leaks import Leak
from support.agent_reports import build_report

TSA_LEAK = Leak("tsa", "", mitigated=True, promised_only=True)
READS = """
/healthz /readyz /metrics /v1/whoami /v1/fleet /v1/fleet/summary /v1/violations /v1/hosts /v1/vms
/v1/vms?limit=1000 /v1/vms?isolation=violated /v1/groups /v1/tiers /v1/tenants /v1/tokens /v1/audit
/v1/ledger /v1/jobs /v1/plans /v1/periodic-work /v1/enrolments /v1/agents /v1/reports/posture
/v1/reports/billing /v1/reports/billing?tenant=t0 /v1/billing/periods
"""
QUESTIONS = {
    "fit": {"vms": [{"vcpus": 2, "memory_mb": 4096, "boundary": "vm"}]},
    "compare": {},
    "failure": {},
    "grow": {"percent": 3},
    "modes": {},
    "advise": {},
    "throughput": {},
    "scenarios": {"scenarios": json.loads(SCENARIOS)},
}
VM = {"tenant": "acme", "vcpus": 2, "memory_mb": 4096}


def create_client(server: Server, token: str | None) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=server.url, headers=headers, timeout=300, trust_env=False)


def enroll_agent(stopwatch: Stopwatch, server: Server, host: str) -> httpx.Client:
    """It has fetched its policy, and sent a report and samples."""
    enrolment = stopwatch.time_route(server.client, "POST /v1/enrolments", {"hosts": 2}).json()
    enrolling = create_client(server, enrolment["token"])
    enrolled = stopwatch.time_route(enrolling, "POST /v1/agent/enrolment", {"host": host}).json()
    stopwatch.time_route(
        server.client, "DELETE /v1/enrolments/{enrolment_id}", enrolment_id=enrolment["id"]
    )
    agent = create_client(server, enrolled["token"])
    policy, now = (
        parse_policy(stopwatch.time_route(agent, "GET /v1/agent/policy").json()),
        time.time(),
    )
    facts = build_report(policy, cores=64, memory_mb=524_288, smt_leaks=True, leaks=(TSA_LEAK,))
    stopwatch.time_route(agent, "POST /v1/agent/report", asdict(facts))
    samples = tuple(Sample(vm.name, now - 1, now, "enforced", vm.boundary) for vm in policy.vms)
    delivery = SampleDelivery(now, (SampleBatch("stream", 1, samples),))
    stopwatch.time_route(agent, "POST /v1/agent/samples", asdict(delivery))
    return agent


def time_service_routes(stopwatch: Stopwatch, environment: Environment, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client)
    for path in READS.split():
        call(f"GET {path}")
    call("POST /v1/fleet (unchanged)", (environment.directory / "fleet.json").read_bytes())
    call(
        "POST /v1/reports/billing/reconciliation", (environment.directory / "bill.csv").read_bytes()
    )
    call("POST /v1/billing/periods", {"start": "2020-02"})
    call("PUT /v1/fleet/pause", {"reason": "benchmark"})
    call("DELETE /v1/fleet/pause")
    call("POST /v1/token-confirmations", {"ids": None})
    call("DELETE /v1/tokens/{id}", id=call("POST /v1/tokens", {"role": "reader"}).json()["id"])
    for time_routes in (
        _time_vm_routes,
        _time_inventory_routes,
        _time_agent_routes,
        _time_job_routes,
    ):
        time_routes(stopwatch, server)


def _time_vm_routes(stopwatch: Stopwatch, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client, name="web")
    call("POST /v1/dry-runs", VM | {"name": "web"})
    call("POST /v1/vms", VM | {"name": "web", "hold": True})
    call("POST /v1/vms/{name}/confirm")
    call("GET /v1/vms/{name}")
    call("POST /v1/vms/{name}/move", {})
    call("POST /v1/vms/{name}/abort")
    call("POST /v1/vms/{name}/resize", {"vcpus": 1, "memory_mb": 2048})
    call("PUT /v1/vms/{name}/state", {"state": "stopped"})
    call("PUT /v1/vms/{name}/boundary", {"boundary": "process"})
    call("DELETE /v1/vms/{name}")
    call("POST /v1/batches (20 VMs)", {"vms": [VM | {"name": f"db{n}"} for n in range(20)]})
    call("POST /v1/observations", {"vms": [VM | {"name": "stray", "host": "h0"}]})


def _time_inventory_routes(stopwatch: Stopwatch, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client, name="new")
    call("PUT /v1/hosts/{name}", {"boundary": "vm", "cores": 32, "memory_mb": 262_144})
    call("PUT /v1/hosts/{name}/maintenance")
    call("DELETE /v1/hosts/{name}/maintenance")
    call("PUT /v1/groups/{name}", {"policy": "anti-affinity"})
    call("PUT /v1/tiers/{name}", {"boundary": "vm"})
    call("POST /v1/tiers/{name}/preview", {"boundary": "vm", "paired": True}, name="vm")
    for kind in ("hosts", "groups", "tiers"):
        call(f"GET /v1/{kind}/{{name}}")
        call(f"DELETE /v1/{kind}/{{name}}")
    call("POST /v1/tenants/{name}/preview", {"tier": "process"}, name="t0")
    call("PUT /v1/tenants/{name}", {"tier": "vm"}, name="t0")
    call("GET /v1/tenants/{name}", name="t0")


def _time_agent_routes(stopwatch: Stopwatch, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client, host="h2", name="h2")
    renewed = stopwatch.time_route(
        enroll_agent(stopwatch, server, "h2"), "POST /v1/agent/tokens"
    ).json()
    stopwatch.time_route(create_client(server, renewed["token"]), "DELETE /v1/agent/tokens")
    call("GET /v1/agents/{host}")
    call("DELETE /v1/hosts/{name}/adoption")
    call("POST /v1/adoptions", {"hosts": ["h2"], "override": True})
    finding = {"finding": TSA_LEAK.name, "hosts": ["h2"]}
    call("POST /v1/finding-acceptances", finding | {"reason": "benchmark"})
    call("POST /v1/finding-withdrawals", finding)
    call("POST /v1/policy-confirmations", {"hosts": None})
    call("DELETE /v1/agents/{host}?forget=true")


def _time_job_routes(stopwatch: Stopwatch, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client)
    call("GET /v1/jobs/{id}", id=call("POST /v1/packings", {}).json()["id"])
    for question, body in QUESTIONS.items():
        call(f"POST /v1/whatif/{question}", body)
    whatif_job = server.client.get("/v1/jobs?kind=whatif").json()["items"][0]
    call("GET /v1/whatif/reports/{id}", id=whatif_job["id"])
    call("POST /v1/plans (pair)", {"goal": "pair"})
    plan = server.client.get("/v1/plans?goal=pair").json()["items"][0]["id"]
    for part in ("", "/progress", "/stale-moves"):
        call(f"GET /v1/plans/{{id}}{part}", id=plan)
    for verb in ("approve", "pause", "resume"):
        call(f"POST /v1/plans/{{id}}/{verb}", id=plan)
    (move,) = call("POST /v1/plans/{id}/moves", {"limit": 1}, id=plan).json()["moves"]
    done = {"state": "done"}
    call("PUT /v1/plans/{id}/moves/{position}", done, id=plan, position=move["position"])
    call("POST /v1/plans/{id}/cancel", id=plan)
    job = server.client.post("/v1/plans", json={"goal": "balance"}).json()["id"]
    call("POST /v1/jobs/{id}/cancel", id=job)


def time_openstack_routes(stopwatch: Stopwatch, environment: Environment, server: Server) -> None:
    call = partial(stopwatch.time_route, server.client)
    call("POST /v1/openstack/syncs", {"full": True})
    for part in ("policy", "status", "aggregates"):
        call(f"GET /v1/openstack/{part}")
    candidates = {"cell1": list(environment.fleet.hosts)[:1000]}
    question = {"server": str(uuid.uuid4()), "project": "acme", "candidates": candidates}
    call("POST /v1/openstack/decisions", question | {"vcpus": 2, "memory_mb": 4096})
    call("GET /v1/reports/billing/reconciliation/nova")
