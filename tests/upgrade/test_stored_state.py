"""What the release stored opens whole, and the released agent and filter use the new service.

release/write_state.py writes the state. Each `upgrade` is a copy of it, opened by the new code.
"""

import json
import re
import shutil
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from operator import itemgetter
from pathlib import Path

import httpx
import pytest

from corepair.agents.nova.policy_cache import PolicyCache
from corepair.agents.nova.protocol import SchedulingRequest
from corepair.cli.main import main
from corepair.placement.plan import deserialize_plan, serialize_plan
from support.prerequisites import COREPAIR, REPOSITORY
from support.servers import Server, wait_until
from support.simulated_cloud import SimulatedCloud

pytestmark = pytest.mark.upgrade

# Each key is a pattern of "ROUTE JSON_PATH" whose value changed on purpose since the release.
# Its value is the text in CHANGELOG.md that announces the change.
DELIBERATE_CHANGES = {
    "/v1/reports/posture .alerts": "Agents count more [CPU findings]",
}

# Patterns of the timestamps and version counters that a request or a start advances.
VOLATILE_VALUES = [
    "/v1/agent/policy .serial",
    "/v1/agent/policy .tag",
    "/v1/fleet/summary .revision",
    "/v1/openstack/status .filter_seen_at",
    "/v1/openstack/status .now",
    "/v1/reports/posture .at",
]

# The keys of each route whose lists have no defined order.
UNORDERED_LISTS = {
    "/v1/fleet": ("hosts", "vms", "tiers", "tenants"),
    "/v1/openstack/policy": ("adopted", "tiers"),
    "/v1/reports/posture": ("exposed_vms",),
}

# Likewise, for the changes that only a restore makes.
DELIBERATE_RESTORE_CHANGES = {
    "/v1/enrolments .items": "delete dashboard sessions and enrolment tokens",
}

# Responses that describe the process. Their own tests compare the names in them.
PROCESS_ROUTES = ("/metrics", "/openapi.json")

SETTINGS = {
    "COREPAIR_EMBEDDED_SCHEDULER": "false",
    "COREPAIR_EMBEDDED_WORKERS": "0",
    "COREPAIR_AGENT_SILENT_SECONDS": "3600",
    "COREPAIR_OPENSTACK_CLOUD": "simulated",
}


class CloudWithUsage(SimulatedCloud):
    def handle_request(self, parts, query):
        if parts[-1] == "os-simple-tenant-usage":
            return 200, {"tenant_usages": []}
        return super().handle_request(parts, query)


@dataclass
class Upgrade:
    state: dict
    directory: Path
    is_restored: bool
    server: Server
    responses: list
    """The new service's, in the order of state["responses"], from before any job ran."""

    def call_api(self, method, path, body=None, **parameters):
        response = self.server.client.request(method, path, json=body, params=parameters)
        assert response.is_success, f"{method} {path}: {response.text}"
        return response.json() if response.content else None

    def get_released_body(self, route):
        return next(entry["body"] for entry in self.state["responses"] if entry["route"] == route)

    def get_spooled_cpu_minutes(self, vm_id):
        period = self.state["periods"]["spool"]
        lines = self.call_api("GET", "/v1/reports/billing", vms=True, **period)["vms"]
        (line,) = (line for line in lines if line["vm"] == vm_id)
        return round(60 * line["figures"]["cpu_hours"], 2)


def list_differences(expected, actual, path=""):
    """Yields (JSON path, expected, actual). Keys that only `actual` has are allowed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from list_differences(value, actual.get(key, "<missing>"), f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from list_differences(*pair, f"{path}.{index}")
    elif expected != actual:
        yield path, expected, actual


def build_headers(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def settings_environment(tmp_path_factory):
    with CloudWithUsage() as cloud:
        for host in ("nova-1", "nova-2"):
            cloud.add_host(host, vcpus=32)
        cloud.add_server("nova-1", 2, "acme", name="server-1", age=7200)
        cloud.add_server("nova-2", 1, "initech", name="server-2", age=7200)
        cloud.aggregates.append({"name": "fast", "hosts": ["nova-1"], "metadata": {}})
        clouds_file = cloud.write_clouds_file(tmp_path_factory.mktemp("cloud") / "clouds.yaml")
        yield SETTINGS | {"OS_CLIENT_CONFIG_FILE": clouds_file}


@pytest.fixture(scope="module")
def released_sqlite_directory(release, settings_environment, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released-sqlite")
    write_state(release, f"sqlite:///{directory}/corepair.db", directory, settings_environment)
    return directory


def write_state(release, database_url, directory, environment):
    clouds = json.loads(Path(environment["OS_CLIENT_CONFIG_FILE"]).read_text())["clouds"]
    cloud_url = clouds["simulated"]["placement_endpoint_override"].removesuffix("/placement")
    release.run_script("write_state.py", database_url, directory, cloud_url, **environment)


@pytest.fixture(scope="module", params=["sqlite", "postgres", "backup"])
def upgrade(request, release, settings_environment, tmp_path_factory):
    """`backup` restores the backup of the SQLite database into PostgreSQL."""
    directory = tmp_path_factory.mktemp(request.param)
    database_url = f"sqlite:///{directory}/corepair.db"
    if request.param != "sqlite":
        database_url = request.getfixturevalue("postgres").create_database()
    if request.param == "postgres":
        write_state(release, database_url, directory, settings_environment)
    else:
        source = request.getfixturevalue("released_sqlite_directory")
        shutil.copytree(source, directory, symlinks=True, dirs_exist_ok=True)
    is_restored = request.param == "backup"
    action = ["restore", str(directory / "released.backup")] if is_restored else ["migrate"]
    assert main(["database", *action, "--database", database_url]) == 0

    state = json.loads((directory / "state.json").read_text())
    server = Server(database_url, directory, **settings_environment).start()
    request.addfinalizer(server.stop)
    upgrade = Upgrade(state, directory, is_restored, server, [])
    if is_restored:
        finish_restore(upgrade)
    for recorded in state["responses"]:
        headers = build_headers(state["tokens"][recorded["role"]])
        upgrade.responses.append(server.client.get(recorded["url"], headers=headers))

    for path in directory.glob("edge-*/state/credentials.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"server": server.url}))
    server.kill()
    server.environment |= {"COREPAIR_EMBEDDED_WORKERS": "1", "COREPAIR_EMBEDDED_SCHEDULER": "true"}
    server.start()
    for job_id in state["queued_job_ids"]:
        wait_for_job(upgrade, job_id)
    return upgrade


def finish_restore(upgrade):
    """The steps of docs/operations.md#restore."""
    upgrade.call_api("POST", "/v1/token-confirmations", {"ids": None})
    upgrade.call_api("DELETE", "/v1/fleet/pause")
    upgrade.call_api("POST", f"/v1/plans/{upgrade.state['running_plan_id']}/resume")


def wait_for_job(upgrade, job_id):
    def is_finished():
        job = upgrade.call_api("GET", f"/v1/jobs/{job_id}", wait=30)
        return job["state"] not in ("queued", "running")

    wait_until(is_finished, f"job {job_id}")


def test_every_get_route_returns_the_released_values(upgrade):
    released_routes = upgrade.state["openapi"]["paths"]
    recorded_routes = {entry["route"] for entry in upgrade.state["responses"]}
    assert {route for route, entry in released_routes.items() if "get" in entry} == recorded_routes

    allowed = [*DELIBERATE_CHANGES, *VOLATILE_VALUES]
    allowed += DELIBERATE_RESTORE_CHANGES if upgrade.is_restored else []
    differences = []
    for recorded, response in zip(upgrade.state["responses"], upgrade.responses, strict=True):
        assert response.status_code == 200, (recorded["url"], response.text)
        route, expected = recorded["route"], recorded["body"]
        if route in PROCESS_ROUTES:
            continue
        actual = response.json()
        for key in UNORDERED_LISTS.get(route, ()):
            for body in (expected, actual):
                body[key].sort(key=itemgetter("name"))
        if route == "/v1/audit":  # The upgrade may add entries, and the newest come first.
            actual["items"] = actual["items"][-len(expected["items"]) :]
        differences += [
            f"{recorded['url']} as {recorded['role']}: {path} was {old!r}, is {new!r}"
            for path, old, new in list_differences(expected, actual)
            if not any(fnmatchcase(f"{route} {path}", pattern) for pattern in allowed)
        ]
    assert not differences, "\n".join(differences)


def test_deliberate_changes_are_in_the_changelog():
    changelog = " ".join((REPOSITORY / "CHANGELOG.md").read_text().split())
    changes = DELIBERATE_CHANGES | DELIBERATE_RESTORE_CHANGES
    assert [text for text in changes.values() if text not in changelog] == []


def list_request_fields(openapi):
    """Yields "METHOD ROUTE", and the same followed by each parameter and body key."""
    for route, operations in openapi["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            names = [f"{entry['in']}:{entry['name']}" for entry in operation.get("parameters", [])]
            for name in re.findall(r'#/components/schemas/([^"]+)', json.dumps(content)):
                names += openapi["components"]["schemas"][name].get("properties", {})
            yield from (f"{method} {route} {name}" for name in ["", *names])


def test_every_route_parameter_and_body_key_exists(upgrade):
    actual = set(list_request_fields(upgrade.call_api("GET", "/openapi.json")))
    assert set(list_request_fields(upgrade.state["openapi"])) - actual == set()


def test_every_metric_exists(upgrade):
    pattern = r"# TYPE (corepair_\w+ \w+)"
    expected = set(re.findall(pattern, upgrade.get_released_body("/metrics")))
    assert len(expected) > 15
    assert expected - set(re.findall(pattern, upgrade.server.client.get("/metrics").text)) == set()


def test_a_revoked_token_stays_revoked(upgrade):
    headers = build_headers(upgrade.state["tokens"]["revoked"])
    assert upgrade.server.client.get("/v1/whoami", headers=headers).status_code == 401


def test_released_dashboard_session_redirects_to_sign_in(upgrade):
    url = f"{upgrade.server.url}/ui/"
    cookies = upgrade.state["cookies"]
    response = httpx.get(url, cookies=cookies, follow_redirects=True, trust_env=False)
    assert (response.status_code, response.url.path) == (200, "/ui/sign-in")


def test_queued_jobs_succeed(upgrade):
    jobs = [
        upgrade.call_api("GET", f"/v1/jobs/{job_id}") for job_id in upgrade.state["queued_job_ids"]
    ]
    assert [job for job in jobs if job["state"] != "succeeded"] == []
    assert upgrade.call_api("GET", "/v1/vms/unplaced")["host"].startswith("cmp-")


def test_periodic_work_keeps_its_names_and_succeeds(upgrade, release):
    expected_names = {path.stem for path in release.directory.glob("control/periodic/[a-z]*.py")}
    expected_names.remove("send_jobs")  # It runs only with a broker.

    def get_errors_after_first_run():
        items = upgrade.call_api("GET", "/v1/periodic-work")["items"]
        if all(item["succeeded_at"] or item["error"] for item in items):
            return {item["name"]: item["error"] for item in items}
        return None

    errors = wait_until(get_errors_after_first_run, "the first run of all periodic work")
    assert expected_names <= errors.keys()
    assert set(errors.values()) == {None}, errors


def test_the_hold_confirms(upgrade):
    held = upgrade.call_api("GET", "/v1/vms/held")
    confirmed = upgrade.call_api("POST", "/v1/vms/held/confirm")
    assert (held["state"], confirmed["state"]) == ("held", "running")
    assert confirmed["host"] == held["host"]


def test_the_move_lands(upgrade):
    moved = upgrade.call_api("POST", "/v1/vms/mover/confirm")
    assert (moved["host"], moved["move"]) == (upgrade.state["move_target"], None)


def test_the_running_plan_finishes(upgrade):
    path = f"/v1/plans/{upgrade.state['running_plan_id']}"
    moved_count = 0
    while moves := upgrade.call_api("POST", f"{path}/moves")["moves"]:
        for move in moves:
            upgrade.call_api("PUT", f"{path}/moves/{move['position']}", {"state": "done"})
            moved_count += 1
    assert (upgrade.call_api("GET", path)["state"], moved_count) == ("done", 2)
    assert upgrade.call_api("GET", "/v1/vms", host="cmp-1")["items"] == []


def test_the_new_agent_delivers_the_released_spool_exactly_once(upgrade, spawn):
    root = upgrade.directory / "edge-1"
    spool_directory = root / "state/spool"
    assert len(list(spool_directory.iterdir())) == 2
    assert upgrade.get_spooled_cpu_minutes("sampled-1") == 6
    agent = spawn(*COREPAIR, "agent", "run", "--sysroot", root, "--state-dir", root / "state")
    agent.wait_until(lambda: not any(spool_directory.iterdir()))
    assert upgrade.get_spooled_cpu_minutes("sampled-1") == 6 + 12


def test_the_released_agent_works_against_the_new_service(upgrade, release):
    enrolment_token = upgrade.state["tokens"]["enrolment"]
    if upgrade.is_restored:
        enrolment_token = upgrade.call_api("POST", "/v1/enrolments", {})["token"]
    arguments = (upgrade.server.url, enrolment_token, upgrade.directory)
    assert upgrade.get_spooled_cpu_minutes("sampled-2") == 6
    policy = json.loads(release.run_script("clients.py", "agent", *arguments))
    assert [(vm["name"], vm["boundary"]) for vm in policy["vms"]] == [("sampled-2", "vm")]
    assert upgrade.call_api("GET", "/v1/vms/sampled-2")["isolation"] == "enforced"
    assert upgrade.get_spooled_cpu_minutes("sampled-2") == 6 + 12
    assert upgrade.call_api("GET", "/v1/agents/edge-3")["host"] == "edge-3"


def test_the_released_filter_works_against_the_new_service(upgrade, release):
    arguments = (upgrade.server.url, upgrade.state["tokens"]["scheduler"], upgrade.directory)
    responses = json.loads(release.run_script("clients.py", "filter", *arguments))
    assert responses["from_service"] == {"hosts": ["nova-1"], "held": True, "reason": ""}
    assert responses["from_cache"] == {"hosts": ["nova-1"], "held": False, "reason": ""}
    assert upgrade.call_api("GET", "/v1/vms/new-server")["state"] == "held"


def test_the_closed_bill_is_identical_after_jobs_and_late_samples(upgrade):
    expected = upgrade.get_released_body("/v1/reports/billing")
    period = upgrade.state["periods"]["closed"]
    actual = upgrade.call_api("GET", "/v1/reports/billing", vms=True, **period)
    assert expected["closed"]
    assert Decimal(expected["total"]["charged"]) > 0
    paths = [path for path, _, _ in list_differences(expected, actual)]
    assert [path for path in paths if path != ".adjustments"] == []
    assert {line["vm"] for line in actual["adjustments"]} <= {"sampled-1", "sampled-2"}


def test_the_new_agent_reads_the_released_policy_cache(
    released_sqlite_directory, hypervisor, command
):
    shutil.copy(released_sqlite_directory / "edge-1/state/policy.json", hypervisor.state_directory)
    hypervisor.start_vm("instance-1", id="sampled-1")
    options = ("--sysroot", hypervisor.root, "--state-dir", hypervisor.state_directory, "--json")
    vm = command("agent", "status", *options).json["vms"]["instance-1"]
    assert (vm["id"], vm["boundary"]) == ("sampled-1", "vm")


def test_the_new_filter_reads_the_released_cache(released_sqlite_directory):
    policy = PolicyCache(released_sqlite_directory / "filter-cache.json", 3600).read_policy()
    candidates = {"cell": ["nova-1", "nova-2"]}
    assert policy.select_hosts(SchedulingRequest("new", "acme", 1, 1024, candidates)).hosts == [
        "nova-1"
    ]
    assert (
        policy.select_hosts(SchedulingRequest("new", "other", 1, 1024, candidates)).hosts
        == candidates["cell"]
    )


def test_the_released_fleet_file_gives_the_same_check(released_sqlite_directory, release, command):
    arguments = ("check", released_sqlite_directory / "fleet.yaml", "--json")
    expected = json.loads(release.run_python("-m", "corepair.cli", *arguments))
    assert expected["vms"] > 10
    assert list(list_differences(expected, command(*arguments).json)) == []


def test_the_released_plan_file_opens_whole(released_sqlite_directory, release):
    arguments = ("rebalance", released_sqlite_directory / "fleet.yaml", "--goal", "drain")
    output = release.run_python("-m", "corepair.cli", *arguments, "--host", "cmp-1", "--json")
    expected = json.loads(output)
    plan = deserialize_plan(expected)
    assert len(plan.moves) == 3
    assert list(list_differences(expected, json.loads(json.dumps(serialize_plan(plan))))) == []
