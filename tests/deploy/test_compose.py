"""The compose file's own commands, settings and health checks, run as plain processes.

Only addresses and paths are replaced. The alert rules and the dashboard are then held to what
that service really exports. No image is built.
"""

import json
import os
import re
import secrets
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from support.api_requests import build_host_entry, build_vm_entry, place_vm, post_fleet
from support.deployment import assert_command_parses, list_setting_names
from support.job_fixtures import Process
from support.prerequisites import COREPAIR, REPOSITORY, find_free_port, find_program
from support.servers import find_postgres_program, wait_until

pytestmark = pytest.mark.deploy

SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "COREPAIR_ADMIN_TOKEN")
MONITORING = REPOSITORY / "helm/monitoring"


def render_compose_config(directory):
    """Reads `.env` from `directory`, and needs no container engine."""
    command = [find_program("docker-compose", "docker-compose"), "--project-directory", directory]
    command += ["--file", REPOSITORY / "docker-compose.yml", "config", "--format", "json"]
    environment = {"HOME": str(directory), "DOCKER_HOST": f"unix://{directory}/no-engine"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """With secrets that are made as the top of the file says."""
    directory = tmp_path_factory.mktemp("compose")
    top = (REPOSITORY / "docker-compose.yml").read_text().partition("#   docker compose up")[0]
    subprocess.run(
        "\n".join(re.findall("^#   (.*)", top, re.M)), shell=True, cwd=directory, check=True
    )
    config = render_compose_config(directory)
    assert config.returncode == 0, config.stderr
    return json.loads(config.stdout)["services"]


@pytest.fixture(scope="module")
def stack(services, postgres, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stack")
    account = services["postgres"]["environment"]
    user, password, name = (account[f"POSTGRES_{key}"] for key in ("USER", "PASSWORD", "DB"))
    postgres.execute_sql(f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
    postgres.execute_sql(f"CREATE DATABASE {name} OWNER {user}")
    ports = {"5432": postgres.port, "6379": find_free_port(), "8000": find_free_port()}
    additions = {"redis": ["--bind", "127.0.0.1", "--port", str(ports["6379"])]}
    programs = {
        "python": sys.executable,
        "pg_isready": find_postgres_program("pg_isready"),
        "redis-server": find_program("redis-server", "redis-server"),
    }

    def localize_argument(name, word):
        word = re.sub(r"\b(5432|6379|8000)\b", lambda port: str(ports[port[0]]), word)
        word = re.sub("@(postgres|redis):", "@127.0.0.1:", word)
        return programs.get(word) or word.replace("/tmp/alive", f"{directory}/{name}.alive")

    def build_environment(name):
        own = {
            key: localize_argument(name, value)
            for key, value in services[name]["environment"].items()
        }
        return own | {"COREPAIR_PORT": str(ports["8000"])}

    def is_healthy(name):
        kind, *words = (
            localize_argument(name, word) for word in services[name]["healthcheck"]["test"]
        )
        options = {"env": os.environ | build_environment(name), "capture_output": True}
        return subprocess.run(words, shell=kind == "CMD-SHELL", **options).returncode == 0

    def start_service(name):
        if name in processes or name == "postgres":
            return
        for needed, how in services[name].get("depends_on", {}).items():
            start_service(needed)
            if how["condition"] == "service_healthy":
                wait_until(lambda needed=needed: is_healthy(needed), needed)
            else:
                assert processes[needed].process.wait() == 0, processes[needed].log.read_text()
        command = [localize_argument(name, word) for word in services[name]["command"]]
        command = (
            (COREPAIR if "build" in services[name] else []) + command + additions.get(name, [])
        )
        processes[name] = Process(command, directory / f"{name}.log", **build_environment(name))

    processes = {}
    headers = {"Authorization": f"Bearer {services['api']['environment']['COREPAIR_ADMIN_TOKEN']}"}
    url = f"http://127.0.0.1:{ports['8000']}"
    try:
        assert not any(map(is_healthy, ["api", "worker", "scheduler", "redis"]))
        for name in services:
            start_service(name)
        for name in ("worker", "scheduler", "api"):
            processes[name].wait_until(lambda name=name: is_healthy(name))
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as api:
            post_fleet(
                api,
                hosts=[build_host_entry("h1"), build_host_entry("h2")],
                vms=[build_vm_entry("old", host="h1")],
            )
            yield SimpleNamespace(api=api, processes=processes, vm=place_vm(api, "web"))
    finally:
        for process in processes.values():
            process.kill()


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(tmp_path, missing):
    lines = [f"{name}={secrets.token_hex()}\n" for name in SECRETS if name != missing]
    (tmp_path / ".env").write_text("".join(lines))
    config = render_compose_config(tmp_path)
    assert config.returncode != 0 and missing in config.stderr


def test_only_the_api_is_published_and_only_on_loopback_and_every_setting_exists(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert {name: ports[0]["host_ip"] for name, ports in published.items()} == {"api": "127.0.0.1"}
    assert set(services["api"]["environment"]) <= list_setting_names()
    password = services["postgres"]["environment"]["POSTGRES_PASSWORD"]
    assert f":{password}@" in services["api"]["environment"]["COREPAIR_DATABASE"]


def test_the_image_is_given_all_of_the_package_and_runs_a_real_command_as_a_user():
    allowed = set(re.findall("^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.M))
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    links = {path.name for path in (REPOSITORY / "src/corepair").iterdir() if path.is_symlink()}
    assert (
        links | {"src", "pyproject.toml", project["readme"], *project["license-files"]} <= allowed
    )
    steps = dict(re.findall("^([A-Z]+) (.*)", (REPOSITORY / "Dockerfile").read_text(), re.M))
    assert_command_parses(json.loads(steps["ENTRYPOINT"]) + json.loads(steps["CMD"]))
    assert set(re.findall(r"COREPAIR_\w+", steps["ENV"])) <= list_setting_names()
    assert int(steps["USER"].partition(":")[0]) > 0


def test_a_vm_is_placed_and_a_job_runs_on_the_celery_worker(stack):
    job = stack.api.post("/v1/plans", json={"goal": "drain", "hosts": [stack.vm["host"]]}).json()
    result = wait_until(lambda: stack.api.get(f"/v1/jobs/{job['id']}?wait=5").json()["result"])
    waves = stack.api.get(f"/v1/plans/{result['plan']}").json()["waves"]
    assert "web" in [move["vm"] for wave in waves for move in wave]
    ran = f"job {job['id']} (plan) ran"
    wait_until(lambda: ran in stack.processes["worker"].log.read_text())
    assert ran not in stack.processes["api"].log.read_text()


@pytest.fixture(scope="module")
def scrape(stack):
    """Each series as Prometheus would store it, with its value."""
    wait_until(lambda: stack.api.get("/v1/periodic-work").json()["items"])
    series = {'up{job="corepair"}': 1.0}
    for family in text_string_to_metric_families(stack.api.get("/metrics").text):
        for sample in family.samples:
            labels = "".join(f'{key}="{value}",' for key, value in sorted(sample.labels.items()))
            series[f'{sample.name}{{{labels}job="corepair"}}'] = sample.value
    return series


def check_with_promtool(directory, series, expected):
    """After an hour of these series, each expression must have a result or not, as expected."""
    checks = [
        {"expr": f"count({query}) > bool 0", "eval_time": "1h"}
        | {"exp_samples": [{"labels": "{}", "value": 1}] if has_result else []}
        for query, has_result in expected.items()
    ]
    inputs = [
        # Counters keep their initial rate, and gauges their value.
        {"series": name, "values": f"{value:f}+{value if 'http_' in name else 0:f}x60"}
        for name, value in series.items()
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    document = {"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}
    (directory / "test.yaml").write_text(json.dumps(document))
    command = [find_program("promtool", "prometheus"), "test", "rules", directory / "test.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_panel_of_the_dashboard_has_data_and_a_healthy_service_raises_no_alert(
    scrape, tmp_path
):
    text = (MONITORING / "dashboard.json").read_text()
    panels = json.loads(text.replace("$job", "corepair").replace("$__rate_interval", "5m"))[
        "panels"
    ]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    check_with_promtool(tmp_path, scrape, dict.fromkeys(queries, True) | {"ALERTS": False})


ALERT_CONDITIONS = {
    "Down": {"up{": 0},
    "DatabaseDown": {"corepair_database_up{": 0},
    "PlacementsPaused": {"corepair_placements_paused{": 1},
    "FilterAuthFailing": {"corepair_filter_auth_failing{": 1},
    "IsolationViolated": {'corepair_vm_isolation{status="violated"': 1},
    "MostAgentsSilent": {"corepair_agents_mass_silence{": 1},
    "AgentsSilent": {'corepair_agents{state="silent"': 1},
    "AgentsUnconfirmed": {"corepair_agents_unconfirmed{": 1},
    "HostsOverfull": {"corepair_hosts_overfull{": 1},
    "CapacityLow": {"corepair_memory_used_mb{": 131_000},
    "RequestsFailing": {},
    "SchedulerDown": {"corepair_scheduler_up{": 0},
    "PeriodicWorkFailing": {'corepair_periodic_failures{work="send_jobs"': 3},
    "PeriodicWorkStuck": {'corepair_periodic_overdue_seconds{work="audit_fleet"': 1000},
    "JobsWaiting": {"corepair_job_wait_seconds{": 700},
    "MoveStuck": {"corepair_plan_move_seconds{": 8000},
}


def test_every_alert_fires_on_its_condition_and_is_documented(scrape, tmp_path):
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [
        f"Corepair{name}" for name in ALERT_CONDITIONS
    ]
    manual = (REPOSITORY / "docs/operations.md").read_text()
    for name, changes in ALERT_CONDITIONS.items():
        series = {key: value for key, value in scrape.items() if "_bucket" not in key}
        for start, value in changes.items():
            (changed,) = (key for key in series if key.startswith(start))
            series[changed] = value
        if name == "RequestsFailing":
            series = {key.replace('status="200"', 'status="503"'): series[key] for key in series}
        firing = f'ALERTS{{alertname="Corepair{name}", alertstate="firing"}}'
        check_with_promtool(tmp_path, series, {firing: True, f"ALERTS unless {firing}": False})
        assert f"`Corepair{name}`" in manual
