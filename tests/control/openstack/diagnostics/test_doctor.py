import subprocess

import pytest

from corepair.cli.main import main
from corepair.control.openstack.diagnostics.doctor import (
    check_cloud,
    check_nova_conf,
    check_service,
)
from corepair.control.openstack.nova.client import connect_to_cloud
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from support.api_requests import build_host_entry, post_fleet
from support.cloud import format_plugin_settings
from support.prerequisites import COREPAIR

VALID_NOVA_CONF = (
    format_plugin_settings() + "[corepair]\nurl = https://corepair.example.org\ntoken_file = /t\n"
)


def list_failures(checks):
    return [(check.level, check.name) for check in checks if check.level != "ok"]


@pytest.mark.parametrize(
    "text",
    [
        VALID_NOVA_CONF,
        VALID_NOVA_CONF.replace("\n", "\r\n").replace(" = ", ":"),
        "\ufeff"
        + VALID_NOVA_CONF.replace("Filter,", "Filter,\n    ").replace(
            "[corepair]", "# x\n[COREPAIR]"
        ),
    ],
)
def test_valid_nova_conf_passes_in_any_layout(text):
    assert list_failures(check_nova_conf(text)) == []


@pytest.mark.parametrize(
    ("old", "new", "expected_failure"),
    [
        (",CorepairFilter", ",CorepairFilter,NUMATopologyFilter", ("error", "filter")),
        ("available_filters = nova.", "# nova.", ("error", "filter")),
        ("[corepair]", "host_subset_size = 30\n[corepair]", ("warning", "weigher")),
        ("token_file", "tokenfile", ("error", "service")),
    ],
)
def test_nova_conf_errors_are_detected(old, new, expected_failure):
    assert list_failures(check_nova_conf(VALID_NOVA_CONF.replace(old, new))) == [expected_failure]


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


def test_tier_with_no_adopted_host_is_an_error(simulated, service, api):
    def list_service_failures():
        return list_failures(check_service(api.get("/v1/openstack/status").json()))

    simulated.add_host("cmp1")
    assert ("error", "sync") in list_service_failures()
    sync_cloud(service)
    assert list_service_failures() == [("warning", "filter"), ("warning", "adoption")]
    api.get("/v1/openstack/policy")
    api.put("/v1/tenants/acme", json={"tier": "vm"})
    assert list_service_failures() == [("error", "adoption")]


def test_adopted_unmeasured_host_is_an_error(simulated, service, api):
    post_fleet(api, hosts=[build_host_entry("cmp1")])
    simulated.add_host("cmp1")
    sync_cloud(service)
    assert ("error", "agents") in list_failures(
        check_service(api.get("/v1/openstack/status").json())
    )


@pytest.mark.parametrize(
    ("disks_per_host", "devices_per_host", "candidate_count"), [(1, 0, 2), (3, 0, 6), (1, 4, 8)]
)
def test_max_placement_results_is_compared_with_allocation_candidates(
    simulated, disks_per_host, devices_per_host, candidate_count
):
    def check_limit(limit):
        nova_conf = f"[scheduler]\nmax_placement_results = {limit}"
        return list_failures(check_cloud(connect_to_cloud("simulated"), nova_conf))

    for host in ("cmp1", "cmp2"):
        simulated.add_host(host)
    simulated.disks_per_host, simulated.devices_per_host = disks_per_host, devices_per_host
    assert check_limit(candidate_count) == []
    assert check_limit(candidate_count - 1) == [("warning", "candidates")]


@pytest.mark.parametrize(
    "denied",
    ["nova-conductor", "os-server-groups", "changes-since", "os-migrations", "os-instance-actions"],
)
def test_doctor_fails_if_nova_denies_a_request_of_sync(simulated, denied):
    def respond_unless_denied(parts, query):
        if denied in simulated.requests[-1]:
            return 403, {"forbidden": {"message": "Policy does not allow it"}}
        return original_handler(parts, query)

    simulated.add_host("cmp1")
    simulated.add_server("cmp1")
    original_handler, simulated.handle_request = simulated.handle_request, respond_unless_denied
    assert list_failures(check_cloud(connect_to_cloud("simulated"))) == [("error", "access")]


def test_command_shows_no_warning_of_the_sdk(simulated, tmp_path):
    simulated.add_host("cmp1")
    arguments = [
        "openstack",
        "export",
        "--os-cloud",
        "simulated",
        "--output",
        tmp_path / "fleet.yaml",
    ]
    result = subprocess.run([*COREPAIR, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_unknown_cloud_error_includes_its_name(simulated, capsys, tmp_path):
    assert main(["openstack", "doctor", "--os-cloud", "nowhere"]) == 1
    assert "nowhere" in capsys.readouterr().out
    assert main(["openstack", "export", "--os-cloud", "nowhere", "--output", f"{tmp_path}/f"]) == 2
    assert 'the cloud "nowhere" of clouds.yaml' in capsys.readouterr().err
