"""Backup, restore and upgrade, by the commands that the manual gives."""

import gzip
import json
import subprocess
from contextlib import closing
from datetime import datetime

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import inspect, select

from corepair.api.app import create_app
from corepair.cli.main import main
from corepair.control.db import schema
from corepair.control.db.tables.imports import import_baselines
from corepair.control.inventory.fleet_import.importer import import_fleet
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.placement.errors import InputError
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.billing_driver import BillingDriver, build_sample
from support.servers import ADMIN_TOKEN, find_postgres_program
from support.stored_plans import run_requested_job, store_plan


@pytest.fixture
def database(monkeypatch, capsys):
    monkeypatch.setenv("COREPAIR_DATABASE", "unset")  # So that what --database sets is undone.

    def database(action, url, *more, status=0):
        exited = main(["database", action, "--database", url, *map(str, more)])
        printed = "".join(capsys.readouterr())
        assert exited == status, printed
        return printed

    return database


@pytest.fixture(params=["to_sqlite", "to_postgres"])
def empty_url(request, tmp_path):
    if request.param == "to_sqlite":
        return f"sqlite:///{tmp_path}/empty.db"
    return request.getfixturevalue("postgres").create_database()


def open_service(url):
    return closing(Service(Settings(database=url, admin_token=ADMIN_TOKEN)))


def create_client(service):
    return TestClient(create_app(service), headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})


def dump_tables(service, excluded=()):
    with service.database.read() as connection:
        return {
            table.name: connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in schema.get_metadata().sorted_tables
            if table.name not in excluded
        }


def populate_database(api, service):
    """More rows than are inserted one by one, a job, and a plan with a move under way."""
    vms = [build_vm_entry("vm é\\'", count=250, memory_mb=1, host="h1")]
    post_fleet(
        api,
        hosts=[build_host_entry("h1", cores=300, cpu_ratio=1.1), build_host_entry("h2")],
        vms=vms,
    )
    place_vm(api, "web", candidates=["h1"])
    run_requested_job(api, service, "/v1/packings")
    store_plan(service, [("web", "h1", "h2")])
    api.post("/v1/plans/1/approve"), api.post("/v1/plans/1/moves")
    assert api.get("/v1/reports/billing").is_success


def test_restore_into_either_database_pauses_placements(
    database, database_url, empty_url, api, service, tmp_path
):
    populate_database(api, service)
    touched = ("fleet_state", "journal", "audit_log", "plans", "tokens")
    database("backup", database_url, backup := tmp_path / "corepair.backup")
    before = dump_tables(service, excluded=touched)
    assert backup.stat().st_mode & 0o077 == 0
    assert "Placements are paused" in database("restore", empty_url, backup)
    with open_service(empty_url) as restored, create_client(restored) as again:
        assert dump_tables(restored, excluded=touched) == before
        assert get_status_and_code(post_vm(again, "new")) == (409, "awaiting_sync")
        assert again.get("/v1/plans/1").json()["state"] == "paused"
        again.delete("/v1/fleet/pause")
        place_vm(again, "new")
        assert again.post("/v1/packings", json={}).json()["id"] == 2
        assert_ledger_matches_fleet(restored)


def test_restore_preserves_billing(database, database_url, empty_url, billing_driver, tmp_path):
    for tenant in ("NULL", "1", '{a,"b\\N}', "é 😀"):
        billing_driver.start_vm(tenant, 3, tenant)
    billing_driver.set_clock(30).send_samples(build_sample("1", 0, 20, cpu=9, wait=1))
    billing_driver.roll_up()
    billing_driver.call_api(
        "POST", "/v1/billing/periods", {"start": "2026-03-01", "end": "2026-03-02"}
    )
    billing_driver.send_samples(build_sample("NULL", 9, 29, "violated"))
    billing_driver.observe_vm("late", since=14)
    database("backup", database_url, backup := tmp_path / "corepair.backup")
    database("restore", empty_url, backup)
    with open_service(empty_url) as restored:
        again = BillingDriver(restored, None)
        for driver in (billing_driver, again):
            assert driver.set_clock(40).send_samples(build_sample("1", 0, 20), sequence=1) == 0
            driver.observe_vm("later", since=20)
        assert (
            again.get_report() == billing_driver.get_report()
            and len(again.get_report().adjustments) == 3
        )


def test_backup_supports_every_column_type():
    tables = schema.get_metadata().tables.values()
    types = {getattr(c.type, "impl_instance", c.type).python_type for t in tables for c in t.c}
    assert types <= {str, int, float, bool, bytes, datetime}


def test_pause_after_external_restore_stops_placements(database, postgres, postgres_url, tmp_path):
    with open_service(postgres_url) as service:
        import_fleet(service.store, "test", json.dumps({"hosts": [build_host_entry()]}).encode())
    dump, target = tmp_path / "corepair.dump", postgres.create_database()
    subprocess.run([find_postgres_program("pg_dump"), "-Fc", "-f", dump, postgres_url], check=True)
    subprocess.run(
        [find_postgres_program("pg_restore"), "-1", "-O", "-d", target, dump], check=True
    )
    database("pause", target)
    with open_service(target) as restored, restored.store.open_view() as live:
        assert list(live.hosts) == ["h1"] and "restored" in live.paused


LATER_LEDGER_COLUMNS = {"billed_boundary": "TEXT", "estimated": "BOOLEAN", "correction": "BOOLEAN"}


def test_migrate_and_older_backup_preserve_fleet(database, empty_url, tmp_path):
    with open_service(empty_url) as old:
        with old.database.write() as connection:
            schema.upgrade_schema(connection, "0001")
            # Only `import_fleet` needs these; they are dropped again to leave schema 0001.
            import_baselines.create(connection)
            for name, column_type in LATER_LEDGER_COLUMNS.items():
                connection.exec_driver_sql(f"ALTER TABLE ledger ADD COLUMN {name} {column_type}")
        fleet = {"hosts": [build_host_entry()], "vms": [build_vm_entry(host="h1")]}
        import_fleet(old.store, "test", json.dumps(fleet).encode())
        with old.database.write() as connection:
            import_baselines.drop(connection)
            for name in LATER_LEDGER_COLUMNS:
                connection.exec_driver_sql(f"ALTER TABLE ledger DROP COLUMN {name}")
        before = old.store.read_fleet()
    with pytest.raises(InputError, match="older schema 0001; run `corepair database migrate`"):
        Service.open(Settings(database=empty_url, migrate=False))
    database("backup", empty_url, tmp_path / "old.backup")
    assert "now" in database("migrate", empty_url) and "already" in database("migrate", empty_url)
    database("restore", other_url := f"sqlite:///{tmp_path}/other.db", tmp_path / "old.backup")
    for url in (empty_url, other_url):
        with closing(Service.open(Settings(database=url, migrate=False))) as new:
            assert new.store.read_fleet() == before


def make_backup_editor(edit):
    return lambda data: gzip.compress(edit(gzip.decompress(data)))


DAMAGE = {
    "is not a complete corepair backup": lambda data: data[:-30],
    "Not a gzipped file": lambda data: b"hosts: []",
    "this is not a corepair backup": lambda data: b"",
    "is truncated": make_backup_editor(lambda text: text[: text.rindex(b'{"rows"')]),
    "unsupported backup version 2": make_backup_editor(
        lambda text: text.replace(b'"version":1', b'"version":2', 1)
    ),
    "does not know": make_backup_editor(
        lambda text: text.replace(b'"schema":"0', b'"schema":"9', 1)
    ),
    "is damaged": make_backup_editor(
        lambda text: text.replace(b'"table":"vms"', b'"table":"x"', 1)
    ),
}


def test_restore_of_corrupt_backup_writes_nothing(database, sqlite_url, empty_url, tmp_path):
    database("backup", sqlite_url, whole := tmp_path / "whole.backup")
    for message, damage in DAMAGE.items():
        (tmp_path / "damaged").write_bytes(damage(whole.read_bytes()))
        assert message in database("restore", empty_url, tmp_path / "damaged", status=2)
    with open_service(empty_url) as service:
        assert inspect(service.database.engine).get_table_names() == []


def test_backup_and_restore_never_overwrite(database, sqlite_url, tmp_path):
    database("backup", sqlite_url, backup := tmp_path / "corepair.backup")
    assert "never overwrites" in database("backup", sqlite_url, backup, status=2)
    assert "needs an empty database" in database("restore", sqlite_url, backup, status=2)
    typo = f"sqlite:///{tmp_path}/typo.db"
    assert "there is no database" in database("backup", typo, tmp_path / "new", status=2)
    assert "cannot use the database" in database("migrate", f"sqlite:///{backup}", status=2)
    assert not (tmp_path / "new").exists() and not (tmp_path / "typo.db").exists()
