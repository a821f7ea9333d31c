"""The service on real databases: in this process, behind a test client, or as a real server.

database_url   an empty, migrated database; the test runs on SQLite and on PostgreSQL
sqlite_url, postgres_url   one of the two. To run a module on one, override `database_url`
settings       override it to change settings; `area_settings` likewise, as a list
service, api   a `Service`, and a client of its app that holds the admin token
client_as      client_as("tenant", tenant="acme") or client_as("agent", host="h1")
serve          serve(url, "--workers", "2", COREPAIR_X="y") starts a `Server`
"""

import shutil

import pytest

from support.servers import ADMIN_TOKEN, Postgres, Server


def migrate_database(url):
    from corepair.control.service import Service
    from corepair.control.settings import Settings

    Service.open(Settings(database=url)).close()
    return url


@pytest.fixture(scope="session")
def postgres():
    """Shared by all tests. One that kills PostgreSQL starts its own."""
    with Postgres(durable=False) as server:
        migrate_database(server.create_database("migrated"))
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.create_database(template="migrated")
    yield url
    postgres.drop_database(url)


@pytest.fixture(scope="session")
def migrated_sqlite_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("sqlite") / "migrated.db"
    migrate_database(f"sqlite:///{path}")
    return path


@pytest.fixture
def sqlite_url(migrated_sqlite_file, tmp_path):
    return f"sqlite:///{shutil.copy(migrated_sqlite_file, tmp_path / 'corepair.db')}"


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def settings(database_url):
    from corepair.control.settings import Settings

    return Settings(database=database_url, admin_token=ADMIN_TOKEN)


@pytest.fixture
def area_settings():
    return []


@pytest.fixture
def service(settings, area_settings):
    from corepair.control.auth.tokens import ensure_first_admin
    from corepair.control.service import Service

    service = Service(settings, *area_settings)
    ensure_first_admin(service)
    yield service
    service.close()


@pytest.fixture
def api(service):
    from fastapi.testclient import TestClient

    from corepair.api.app import create_app

    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    with TestClient(create_app(service), headers=headers) as client:
        yield client


@pytest.fixture
def client_as(api, service):
    from fastapi.testclient import TestClient

    from corepair.control.auth.tokens import issue_token

    def create_client(role, **bound_to):
        """With None for a role, the client sends no token."""
        client = TestClient(api.app)
        client.portal = api.portal
        if role is not None:
            with service.database.write() as connection:
                _, secret = issue_token(connection, "test", role, role, **bound_to)
            client.headers["Authorization"] = f"Bearer {secret}"
        return client

    return create_client


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start_server(database_url, *arguments, wait=True, **environment):
        servers.append(server := Server(database_url, tmp_path, *arguments, **environment))
        return server.start(wait)

    yield start_server
    for server in servers:
        server.stop()
