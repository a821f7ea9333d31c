import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.placement.checker import check_fleet
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.servers import Postgres, wait_until
from support.traffic import Traffic

pytestmark = pytest.mark.faults

LARGE_HOST_POOL = [build_host_entry("h", cores=16, count=500)]
TENANTS_WITH_TIERS = [
    {"name": f"t{n}", "tier": tier} for n, tier in enumerate(["tenant", "tenant", "host"])
]


@pytest.fixture
def start_replicas(serve):
    def start_two_servers(url):
        settings = {"COREPAIR_STRATEGY": "pack", "COREPAIR_EMBEDDED_SCHEDULER": "false"}
        return [
            server.wait_until_ready()
            for server in [serve(url, wait=False, **settings) for _ in range(2)]
        ]

    return start_two_servers


def post_concurrently(servers, requests):
    """Send all `requests` simultaneously, distributed round-robin over `servers`."""
    barrier = threading.Barrier(len(requests))

    def send_request(index):
        barrier.wait()
        return post_vm(servers[index % len(servers)].client, **requests[index])

    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(send_request, range(len(requests))))


def count_status_codes(responses):
    return Counter(response.status_code for response in responses)


def test_exactly_one_concurrent_request_gets_the_last_core_group_slot_or_name(
    start_replicas, database_url, service
):
    servers = start_replicas(database_url)
    for round_index in range(5):
        zone, large_zone = f"core{round_index}", f"wide{round_index}"
        post_fleet(
            servers[0].client,
            hosts=[
                build_host_entry(zone, cores=1, zone=zone),
                build_host_entry(large_zone, cores=64, zone=large_zone),
            ],
            groups=[{"name": large_zone, "policy": "anti-affinity"}],
        )
        last_core = [{"name": f"{zone}-{n}", "zone": zone} for n in range(12)]
        assert count_status_codes(post_concurrently(servers, last_core)) == {201: 1, 409: 11}
        last_slot = [
            {"name": f"{large_zone}-{n}", "zone": large_zone, "group": large_zone}
            for n in range(12)
        ]
        assert count_status_codes(post_concurrently(servers, last_slot)) == {201: 1, 409: 11}
        responses = post_concurrently(
            servers, [{"name": f"same{round_index}", "zone": large_zone}] * 12
        )
        assert count_status_codes(responses) == {201: 1, 200: 11}
        assert len({response.json()["id"] for response in responses}) == 1
    assert check_fleet(service.store.read_fleet()) == []
    assert_ledger_matches_fleet(service)


def test_killing_an_api_process_under_load_loses_nothing(start_replicas, database_url, service):
    servers = start_replicas(database_url)
    post_fleet(servers[0].client, hosts=LARGE_HOST_POOL, tenants=TENANTS_WITH_TIERS)
    with Traffic(servers) as traffic:
        for server in servers:
            traffic.wait_for_more()
            server.kill()
            traffic.wait_for_more()
            server.start()
        traffic.wait_for_more()
    traffic.assert_nothing_was_lost(service)


def test_tier_raised_on_another_replica_applies_to_concurrent_claims(start_replicas, postgres_url):
    servers = start_replicas(postgres_url)
    post_fleet(servers[0].client, hosts=LARGE_HOST_POOL, tenants=TENANTS_WITH_TIERS)
    with Traffic(servers) as traffic:
        traffic.wait_for_more()
        assert servers[1].client.put("/v1/tenants/t1", json={"tier": "vm"}).status_code == 200
        traffic.wait_for_more()
    vms = servers[0].client.get("/v1/vms?tenant=t1&limit=1000").json()["items"]
    assert {vm["boundary"] for vm in vms} == {"vm"}


def test_killing_postgresql_under_load_returns_503_and_loses_nothing(start_replicas):
    with Postgres(durable=True) as postgres:
        url = postgres.create_database()
        servers = start_replicas(url)  # They also migrate it at once.
        client = servers[0].client
        post_fleet(client, hosts=LARGE_HOST_POOL, tenants=TENANTS_WITH_TIERS)
        with Traffic(servers) as traffic:
            traffic.wait_for_more(60)
            postgres.kill()
            for send_request in (
                lambda: post_vm(client),
                lambda: client.get("/v1/vms"),
                lambda: client.get("/readyz"),
            ):
                started_at = time.monotonic()
                assert get_status_and_code(send_request()) == (503, "database_unavailable")
                assert time.monotonic() - started_at < 10  # Well below the lock timeout.
            assert client.get("/healthz").status_code == 200
            assert "corepair_database_up 0.0" in client.get("/metrics").text
            postgres.start()
            traffic.wait_for_more(60)
        for server in servers:
            wait_until(
                lambda s=server: s.client.get("/readyz").is_success, "the replica to recover"
            )
        with closing(Service(Settings(database=url))) as service:
            traffic.assert_nothing_was_lost(service)
        assert "Traceback" not in "".join(server.log.read_text() for server in servers)
        place_vm(client)


def test_unresponsive_postgresql_returns_503_instead_of_blocking(serve):
    with Postgres(durable=False) as postgres:
        client = serve(postgres.create_database(), COREPAIR_EMBEDDED_SCHEDULER="false").client
        post_fleet(client, hosts=[build_host_entry()])
        postgres.signal_all(signal.SIGSTOP)
        try:
            assert get_status_and_code(client.get("/v1/vms")) == (503, "database_unavailable")
            assert get_status_and_code(post_vm(client)) == (503, "database_unavailable")
        finally:
            postgres.signal_all(signal.SIGCONT)
        wait_until(lambda: post_vm(client).is_success, "the service to recover")
