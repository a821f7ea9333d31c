"""Paging and the sync cursor, against a simulated cloud that sends no Date header."""

import pytest

from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudError, connect_to_cloud
from corepair.control.openstack.sync.cloud_sync import sync_cloud
from support import simulated_cloud


@pytest.fixture
def database_url(sqlite_url, simulated):
    return sqlite_url


def test_sync_reads_changes_from_a_conductor_whose_clock_is_an_hour_behind(simulated, service):
    simulated.conductors.append({"state": "up", "lag_seconds": 3600})
    simulated.add_host("cmp1")
    sync_cloud(service)
    simulated.add_server("cmp1", age=3600)
    assert sync_cloud(service).vms_changed == 1


def test_sync_cursor_ignores_conductors_that_are_down(simulated, service):
    simulated.conductors.append({"state": "down", "lag_seconds": 7200})
    simulated.add_host("cmp1")
    simulated.add_server("cmp1", age=3600)
    sync_cloud(service)
    assert sync_cloud(service).servers_read == 0
    simulated.conductors[0]["state"] = "down"
    with pytest.raises(CloudError, match="no nova-conductor that is up"):
        sync_cloud(service)


@pytest.mark.parametrize("unmapped", [{"cmp1"}, {"cmp0", "cmp1", "cmp2"}, {"cmp2", "cmp3", "cmp4"}])
def test_read_nodes_continues_after_short_and_empty_pages(simulated, monkeypatch, unmapped):
    monkeypatch.setattr(simulated_cloud, "PAGE", 3)
    for index in range(8):
        simulated.add_host(f"cmp{index}")
    simulated.unmapped = unmapped
    nodes = queries.read_compute_nodes(connect_to_cloud("simulated"))
    assert nodes.by_host.keys() == simulated.hosts.keys() - unmapped
    (note,) = nodes.notes
    assert all(host in note for host in unmapped)


def test_read_servers_continues_after_a_short_page(simulated, monkeypatch):
    """Nova drops the duplicate of a server that is both a build request and an instance."""
    paginate = simulated_cloud._build_page
    servers = [simulated.add_server("cmp1") for _ in range(5)]
    monkeypatch.setattr(simulated_cloud, "PAGE", 3)
    monkeypatch.setattr(
        simulated_cloud,
        "_build_page",
        lambda *args: paginate(*args, lambda s: s["id"] != servers[0]),
    )
    assert [server.id for server in queries.read_servers(connect_to_cloud("simulated"))] == servers[
        1:
    ]
