"""The service on a standby, behind PgBouncer, on a later schema, and on a new SQLite file."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest
from fastapi.testclient import TestClient

from corepair.api.app import create_app
from corepair.control.auth.tokens import ensure_first_admin
from corepair.control.backup import write_backup
from corepair.control.errors import Problem
from corepair.control.service import Service
from corepair.control.settings import Settings
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.prerequisites import find_free_port, find_program
from support.servers import ADMIN_TOKEN, Postgres, wait_until

UNAVAILABLE = (503, "database_unavailable")
SET_LATER_SCHEMA = "UPDATE alembic_version SET version_num = '9999'"


def open_service(url, **settings):
    return closing(Service.open(Settings(database=url, admin_token=ADMIN_TOKEN, **settings)))


def create_client(service):
    return TestClient(create_app(service), headers={"Authorization": f"Bearer {ADMIN_TOKEN}"})


def assert_only_reads_succeed(client, expected_detail):
    for response in (
        client.get("/readyz"),
        post_vm(client),
        client.post("/v1/tokens", json={"role": "reader"}),
    ):
        assert get_status_and_code(response) == UNAVAILABLE
        assert expected_detail in response.json()["detail"]
    assert "corepair_database_up 0.0" in client.get("/metrics").text
    assert client.get("/v1/hosts/h1").status_code == 200


def test_standby_is_not_ready_until_promoted(tmp_path):
    with Postgres(durable=False) as server:
        url = server.create_database()
        with open_service(url) as service:
            ensure_first_admin(service)
            post_fleet(create_client(service), hosts=[build_host_entry()])
        server.process.terminate()
        server.process.wait()
        (server.directory / "data/standby.signal").touch()
        server.start()
        with open_service(url) as service:
            client = create_client(service)
            assert_only_reads_succeed(client, "read-only")
            assert write_backup(service.database, tmp_path / "backup") > 0
            server.execute_sql("SELECT pg_promote()")
            assert client.get("/readyz").status_code == 200
            place_vm(client)


def test_writes_to_a_later_schema_are_rejected(api, service):
    post_fleet(api, hosts=[build_host_entry()])
    with closing(Service(service.settings)) as worker:
        with service.database.write() as connection:
            connection.exec_driver_sql(SET_LATER_SCHEMA)
        assert_only_reads_succeed(api, "schema 9999")
        with pytest.raises(Problem, match="schema 9999"), worker.database.write():
            pass


def test_write_started_during_a_migration_sees_the_new_schema(postgres_url):
    def run_empty_write():
        with service.database.write():
            pass

    with open_service(postgres_url) as service, ThreadPoolExecutor(1) as pool:
        with service.database.write(is_migration=True) as connection:
            connection.exec_driver_sql(SET_LATER_SCHEMA)
            future = pool.submit(run_empty_write)
            waiter_count_sql = (
                "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
            )
            wait_until(
                lambda: future.done() or connection.exec_driver_sql(waiter_count_sql).scalar()
            )
        assert "schema 9999" in str(future.exception())


@pytest.fixture(params=["", "DISCARD ALL"], ids=["shared_sessions", "reset_sessions"])
def pgbouncer_url(request, postgres, postgres_url):
    """Transaction mode. Session state either leaks to other clients, or is lost at each commit."""
    executable, port = find_program("pgbouncer", "pgbouncer"), find_free_port()
    url = postgres_url.replace(f":{postgres.port}/", f":{port}/")

    def accepts_connections():
        assert process.poll() is None
        with suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        config = Path(directory, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            f"server_reset_query = {request.param}\nserver_reset_query_always = 1\n"
        )
        user_option = ["-u", "postgres"] if os.geteuid() == 0 else []
        with subprocess.Popen([executable, "-q", *user_option, config]) as process:
            try:
                wait_until(accepts_connections, "PgBouncer")
                yield url
            finally:
                process.kill()


def test_lock_timeout_applies_behind_pgbouncer_and_does_not_leak(pgbouncer_url, postgres_url):
    with open_service(pgbouncer_url, lock_timeout_seconds=0.25) as service:
        for begin in (service.database.read, service.database.write):
            with begin() as connection:
                assert connection.exec_driver_sql("SHOW lock_timeout").scalar() == "250ms"
        with psycopg.connect(pgbouncer_url) as other_client:
            assert other_client.execute("SHOW lock_timeout").fetchone() == ("0",)
        with psycopg.connect(postgres_url) as lock_holder:
            lock_holder.execute("SELECT FROM fleet_state FOR UPDATE")
            with pytest.raises(Problem) as raised, service.store.open_transaction("test"):
                pass
        assert "lock timeout" in str(raised.value.__cause__)


def test_two_replicas_place_and_back_up_behind_pgbouncer(pgbouncer_url, tmp_path):
    with open_service(pgbouncer_url) as first, open_service(pgbouncer_url) as second:
        ensure_first_admin(first)
        clients = [create_client(first), create_client(second)]
        post_fleet(
            clients[0],
            hosts=[build_host_entry(cores=64)],
            vms=[build_vm_entry("copied", count=250)],
        )
        for index in range(16):  # psycopg would prepare a statement at its sixth execution.
            place_vm(clients[index % 2], f"v{index}")
        assert len(first.store.read_fleet().vms) == len(second.store.read_fleet().vms) == 266
        assert write_backup(first.database, tmp_path / "backup") > 266


def test_direct_connection_uses_prepared_statements(postgres_url):
    with open_service(postgres_url) as service, service.database.write() as connection:
        query = "SELECT count(*) FROM pg_prepared_statements"
        assert max(connection.exec_driver_sql(query).scalar() for _ in range(8)) > 0


def get_file_modes(directory):
    return {path.name: path.stat().st_mode & 0o777 for path in directory.iterdir()}


def test_sqlite_files_are_created_with_mode_600_and_older_ones_are_restricted(tmp_path):
    url, expected = f"sqlite:///{tmp_path}/db", dict.fromkeys(("db", "db-wal", "db-shm"), 0o600)
    with open_service(url):
        assert get_file_modes(tmp_path) == expected
        for path in tmp_path.iterdir():
            path.chmod(0o644)
        with open_service(url):
            assert get_file_modes(tmp_path) == expected
