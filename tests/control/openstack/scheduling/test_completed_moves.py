"""A second migration before sync has seen the first."""

import pytest

from corepair.control.agents.reports import record_report
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from support.agent_reports import build_report
from support.api_requests import assert_ledger_matches_fleet
from support.server_lifecycle import SimulatedServer

HOSTS = ["cmp1", "cmp2", "cmp3"]


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


@pytest.mark.parametrize(
    ("landed", "nova_answers", "candidates", "expected_hosts"),
    [
        (True, True, ["cmp3"], ("cmp2", "cmp3")),
        (False, True, ["cmp3"], ("cmp1", "cmp3")),
        (True, False, ["cmp1"], ("cmp2", "cmp1")),
    ],
)
def test_second_migration_keeps_the_servers_real_host(
    simulated, service, api, landed, nova_answers, candidates, expected_hosts
):
    def request_migration(hosts):
        body = {"server": "web", "project": "acme", "vcpus": 1, "memory_mb": 1024}
        body |= {"flavor": "m1", "exists": True, "candidates": {"cell": hosts}}
        assert api.post("/v1/openstack/decisions", json=body).json()["hosts"] == hosts

    for host in HOSTS:
        simulated.add_host(host)
    server = SimulatedServer(simulated, "web")
    sync_cloud(service)
    for host in HOSTS:
        record_report(service, host, build_report())
    api.post("/v1/adoptions", json={"hosts": HOSTS}).raise_for_status()
    request_migration(["cmp2"])
    if landed:
        server.live_migrate("cmp2")
    simulated.silent = set() if nova_answers else {"cmp2"}
    for _ in range(2):
        request_migration(candidates)
        with service.store.open_view() as cache:
            assert cache.vms["web"].hosts == expected_hosts
    assert_ledger_matches_fleet(service)
