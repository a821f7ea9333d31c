import random
import sqlite3
from contextlib import closing, suppress

import pytest
from sqlalchemy import event, exc

from corepair.control.errors import Problem
from corepair.control.inventory.hosts import declare_host, delete_host
from corepair.control.scheduling import claims, migrations
from corepair.control.scheduling.claims import ClaimRequest, claim_vm
from corepair.control.scheduling.host_selection import NoHostFitsError, SelectionOptions
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.control.state import store
from corepair.control.state.records import GroupRecord, TenantRecord, VMSpec, replace
from corepair.control.tiers.updates import save_tenant
from corepair.placement.checker import find_violations
from corepair.placement.model import BOUNDARIES, Group
from support.api_requests import assert_ledger_matches_fleet
from support.fleets import generate_host, make_host


@pytest.fixture
def replica(settings):
    with closing(Service(settings)) as other:
        yield other


def snapshot_cache(service):
    with service.store.open_view() as cache:
        occupancy = cache.cluster_state.occupancy
        return (
            *(
                dict(mapping)
                for mapping in (
                    cache.hosts,
                    cache.vms,
                    cache.tenants,
                    cache.suffixed_vms,
                    cache.deadlines,
                )
            ),
            cache.build_fleet(),
            {name: dict(residents) for name, residents in occupancy.residents.items()},
            {name: (load.shared, load.memory_mb) for name, load in occupancy.loads.items()},
            +cache.vm_state_counts,
        )


def build_claim_operation(name, **spec_fields):
    return lambda transaction: (
        claim_vm(transaction, ClaimRequest(VMSpec(name, "acme", 1, 512, **spec_fields))).vm
    )


def add_host(service, **host_fields):
    with service.store.open_transaction("test") as transaction:
        declare_host(transaction, make_host(**host_fields), "api")


def apply_rule_preserving_operation(rng, transaction):
    """Apply a random operation that must never introduce a violation."""
    records = sorted(transaction.cache.vms.values(), key=lambda vm: (vm.tenant, vm.name))
    if not records or rng.random() < 0.45:
        groups = ("g",) if rng.random() < 0.2 else ()
        spec = VMSpec(
            f"v{rng.randrange(20)}", rng.choice("abc"), rng.randint(1, 3), 1024, groups=groups
        )
        claim_vm(transaction, ClaimRequest(spec, hold_seconds=rng.choice([None, None, 600])))
        return
    vm = rng.choice(records)
    resized = replace(vm.spec, vcpus=rng.randint(1, 4))
    rng.choice(
        [
            lambda: migrations.start_move(transaction, vm, SelectionOptions()),
            lambda: migrations.start_move(
                transaction, vm, SelectionOptions(), spec=resized, hold_seconds=600
            ),
            lambda: migrations.finish_move(transaction, vm),
            lambda: migrations.abort_move(transaction, vm),
            lambda: claims.confirm_hold(transaction, vm),
            lambda: claims.set_vm_state(transaction, vm, rng.choice(["stopped", "shelved"])),
            lambda: claims.delete_vm(transaction, vm),
        ]
    )()


def apply_rule_breaking_operation(rng, transaction):
    record = transaction.cache.hosts.get(name := f"h{rng.randrange(5)}")
    if record is None or rng.random() < 0.2:
        declare_host(transaction, generate_host(rng, name), "api")
    elif rng.random() < 0.2:
        delete_host(transaction, record, with_vms=True)
    elif rng.random() < 0.5:
        transaction.put_host(replace(record, adopted=not record.adopted))
    else:
        save_tenant(
            transaction, TenantRecord(rng.choice("abc"), rng.choice(BOUNDARIES)), lower=True
        )


@pytest.mark.parametrize("seed", range(2))
def test_random_operations_keep_replicas_equal_and_claims_valid(service, replica, settings, seed):
    rng = random.Random(seed)
    with service.store.open_transaction("test") as transaction:
        transaction.put_group(GroupRecord(Group("g", "anti-affinity")))
        save_tenant(transaction, TenantRecord("a", "tenant"))
        for index in range(5):
            declare_host(transaction, generate_host(rng, f"h{index}"), "api")
    for iteration in range(120):
        with (
            suppress(Problem),
            rng.choice([service, replica]).store.open_transaction("test") as transaction,
        ):
            for _ in range(rng.randint(1, 3)):
                (
                    apply_rule_breaking_operation
                    if iteration >= 70 and rng.random() < 0.3
                    else apply_rule_preserving_operation
                )(rng, transaction)
            assert (
                iteration >= 70 or find_violations(transaction.cache.cluster_state.occupancy) == []
            )
    with closing(Service(settings)) as fresh:
        assert snapshot_cache(service) == snapshot_cache(replica) == snapshot_cache(fresh)
    assert_ledger_matches_fleet(service)


def test_queued_claims_share_one_commit_and_fail_independently(service):
    add_host(service, cores=3)
    with service.store.open_transaction("test") as transaction:
        futures = [
            service.store.submit_write("test", build_claim_operation(f"v{index}"))
            for index in range(5)
        ]
    assert [type(future.exception(60)) for future in futures] == [type(None)] * 3 + [
        NoHostFitsError
    ] * 2
    with service.store.open_view() as cache:
        assert (cache.revision, len(cache.vms)) == (transaction.revision + 1, 3)


def test_failed_commit_rolls_back_the_cache(service):
    def raise_commit_error(_):
        raise exc.OperationalError("COMMIT", None, OSError("disk full"))

    add_host(service)
    before = snapshot_cache(service)
    event.listen(service.database.engine, "commit", raise_commit_error, once=True)
    assert (
        service.store.submit_write("test", build_claim_operation("lost")).exception(60).code
        == "database_unavailable"
    )
    assert snapshot_cache(service) == before
    assert service.store.cache.host_revisions["h"] <= service.store.cache.revision


def test_host_revision_advances_only_on_changes_to_the_host_or_its_vms(service, replica):
    add_host(service, name="a", zone="east")
    add_host(service, name="b", zone="west")
    with replica.store.open_view() as cache:
        seen_revision = cache.revision
    service.store.submit_write("test", build_claim_operation("v", zone="west")).result(60)
    with replica.store.open_view() as cache:
        assert [
            name for name, revision in cache.host_revisions.items() if revision > seen_revision
        ] == ["b"]


def test_replica_behind_the_pruned_journal_reloads_the_fleet(service, replica, monkeypatch):
    monkeypatch.setattr(store, "JOURNAL_REVISIONS", 1)
    add_host(service)
    snapshot_cache(replica)
    for index in range(4):
        service.store.submit_write("test", build_claim_operation(f"v{index}")).result(60)
    service.store.prune_journal()
    assert snapshot_cache(replica) == snapshot_cache(service)


@pytest.mark.parametrize("changes_since_restore", [0, 1, 3])
def test_replica_reloads_the_fleet_after_a_restore(sqlite_url, changes_since_restore):
    settings = Settings(database=sqlite_url)
    with (
        closing(Service(settings)) as service,
        closing(Service(settings)) as replica,
        closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as database,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        add_host(service)
        database.backup(backup)
        replica.store.submit_write("test", build_claim_operation("forgotten")).result(60)
        backup.backup(database)
        for index in range(changes_since_restore):
            service.store.submit_write("test", build_claim_operation(f"v{index}")).result(60)
        assert "forgotten" not in replica.store.read_fleet().vms
        assert snapshot_cache(replica) == snapshot_cache(service)


def test_lock_timeout_fails_the_write_with_503(service, settings):
    short_timeout_service = Service(settings.model_copy(update={"lock_timeout_seconds": 0.05}))
    with closing(short_timeout_service), service.store.open_transaction("test"):
        assert (
            short_timeout_service.store.submit_write("test", build_claim_operation("v"))
            .exception(60)
            .status
            == 503
        )


def test_connection_lost_before_flush_raises_database_unavailable(postgres, postgres_url, caplog):
    with closing(Service(Settings(database=postgres_url))) as service:
        add_host(service)
        before = snapshot_cache(service)
        with (
            pytest.raises(Problem, match="did not answer"),
            service.store.open_transaction("test") as transaction,
        ):
            build_claim_operation("v")(transaction)
            backend = transaction.connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
            postgres.execute_sql(f"SELECT pg_terminate_backend({backend}, 60000)")
        assert snapshot_cache(service) == before
        assert (
            service.store.submit_write("test", build_claim_operation("v")).result(60).host
            is not None
        )
    assert "Traceback" not in caplog.text
