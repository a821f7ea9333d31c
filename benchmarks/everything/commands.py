"""Times each command as a process, with text output unless its JSON is needed."""

import time

from benchmarks.everything.environment import Environment, Server
from benchmarks.everything.routes import enroll_agent
from benchmarks.everything.stopwatch import Stopwatch

ON_FILES = """
--help
check fleet.json
check fleet.yaml
place unplaced.json
place unplaced.json --strategy spread
replay trace.csv --fleet hosts.json
rebalance fleet.json --goal repair
rebalance fleet.json --goal pair
rebalance fleet.json --goal consolidate
rebalance fleet.json --goal balance
rebalance fleet.json --goal drain --host h0
whatif fit fleet.json --vcpus 2 --memory-mb 4096 --boundary vm
whatif compare fleet.json
whatif failure fleet.json
whatif grow fleet.json --percent 3
whatif modes fleet.json
whatif advise fleet.json
whatif throughput fleet.json
whatif scenarios fleet.json scenarios.json
import RVTools_tabvInfo.csv RVTools_tabvHost.csv --boundary vm --output imported.json
"""
ON_THE_SERVICE = """
fleet status
fleet export
fleet place
fleet pause benchmark
fleet resume
check --server {url}
hosts list
hosts show h0
hosts vms h0
hosts maintain h1
hosts drain h1
hosts activate h1
hosts disown h3
hosts adopt h3 --override
tiers list
tiers create gold --boundary vm
tiers show gold
tiers change gold --price 0.05
tiers retire gold
tenants list
tenants show t0
tenants vms t0
tenants set t0 --tier process --preview
tokens list
tokens whoami
tokens confirm --all
plans list
jobs list
jobs show 1
jobs periodic
agents enrolment
agents list
agents show h3
agents accept tsa h3 --reason benchmark
agents withdraw tsa h3
agents confirm --all
agents posture
agents revoke h3 --forget
hosts delete h3 --with-vms
billing report
billing reconcile bill.csv
billing close --start 2020-01
billing periods
"""
ON_OPENSTACK = """
openstack export --os-cloud simulated --output exported.json
openstack sync
openstack sync --changes
openstack status
openstack doctor --os-cloud simulated
openstack aggregates
openstack adopt first --override
openstack disown first
"""


def time_commands(stopwatch: Stopwatch, lines: str, **values: object) -> None:
    for line in lines.strip().splitlines():
        stopwatch.time_command(line, **values)


def time_service_commands(stopwatch: Stopwatch, server: Server) -> None:
    enroll_agent(Stopwatch(), server, "h3")
    time_commands(stopwatch, ON_THE_SERVICE, url=server.url)
    token = stopwatch.time_command("tokens issue --role reader --json").json
    stopwatch.time_command("tokens revoke {id}", id=token["id"])
    plan = stopwatch.time_command(
        "rebalance --server {url} --goal pair --json", url=server.url
    ).json["id"]
    for verb in ("show", "check", "approve", "pause", "resume"):
        stopwatch.time_command(f"plans {verb} {{plan}}", plan=plan)
    first, *other_moves = stopwatch.time_command(
        "plans next {plan} --limit 4 --json", plan=plan
    ).json["moves"]
    stopwatch.time_command("plans failed {plan} {vm}", plan=plan, vm=first["vm"])
    stopwatch.time_command(
        "plans done {plan} {vms}", plan=plan, vms=" ".join(m["vm"] for m in other_moves)
    )
    stopwatch.time_command("plans cancel {plan}", plan=plan)
    stopwatch.time_command("plans follow {plan}", plan=plan)


def time_database_commands(stopwatch: Stopwatch, environment: Environment, url: str) -> None:
    started = time.perf_counter()
    with environment.run_service(url) as server:
        stopwatch.record_time("Command", "serve (until ready)", time.perf_counter() - started)
        # The first job waits for a worker to start, so there is time to cancel it.
        job = server.client.post("/v1/plans", json={"goal": "balance"}).json()["id"]
        stopwatch.time_command("jobs cancel {job}", job=job)
    stopwatch.time_command("database backup fleet.backup --database {url}", url=url)
    stopwatch.time_command("database pause --database {url}", url=url)
    stopwatch.time_command(
        "database migrate --database {url}", url=environment.postgres.create_database()
    )
    restored = environment.postgres.create_database()
    stopwatch.time_command("database restore fleet.backup --database {url}", url=restored)
