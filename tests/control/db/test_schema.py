from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import exc, text

from corepair.control.db import schema
from corepair.control.inventory.hosts import declare_host
from corepair.control.scheduling.claims import ClaimRequest, claim_vm
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.control.state.records import VMSpec
from corepair.placement.errors import InputError
from support.fleets import make_host


def test_migrated_schema_equals_the_declared_tables(service):
    with service.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.get_metadata()) == []


@pytest.fixture(params=["sqlite", "postgres"])
def empty_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/empty.db"
    return request.getfixturevalue("postgres").create_database()


def test_open_without_migrate_rejects_an_empty_database(empty_url):
    with pytest.raises(InputError, match="has no schema; run `corepair database migrate`"):
        Service.open(Settings(database=empty_url, migrate=False))


def test_concurrent_migrations_succeed(empty_url):
    with ThreadPoolExecutor(4) as pool:
        services = list(pool.map(Service.open, [Settings(database=empty_url)] * 4))
    for service in services:
        schema.require_current_schema(service.database)
        service.close()


def test_open_rejects_a_later_schema(service):
    with service.database.write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="schema 9999, which this release does not know"):
        Service.open(service.settings)


@pytest.mark.parametrize("statement", ["UPDATE ledger SET vcpus = 9", "DELETE FROM ledger"])
def test_database_rejects_ledger_updates_and_deletes(service, statement):
    with service.store.open_transaction("test") as transaction:
        declare_host(transaction, make_host(), "api")
        claim_vm(transaction, ClaimRequest(VMSpec("v", "acme", 1, 512)))
    with (
        pytest.raises(exc.DatabaseError, match="append-only"),
        service.database.write() as connection,
    ):
        connection.execute(text(statement))
