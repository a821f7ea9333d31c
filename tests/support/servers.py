"""A private PostgreSQL and real `corepair serve` processes, on loopback."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from support.prerequisites import COREPAIR, REPOSITORY, find_free_port

ADMIN_TOKEN = "admin-token-for-tests"


def wait_until(condition, description="the condition", seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {description}"
        time.sleep(0.05)
    return value


def find_postgres_program(name):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")) or [shutil.which(name)]
    if found[-1] is None:
        pytest.skip(f"install postgresql: {name} was not found")
    return str(found[-1])


class Postgres:
    """A context manager. Without `durable`, fsync is off."""

    def __init__(self, durable=True):
        self.durable = durable
        self.port = find_free_port()
        # PostgreSQL will not run as root.
        self._user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}

    def __enter__(self):
        initdb = find_postgres_program("initdb")
        self.directory = Path(tempfile.mkdtemp(prefix="corepair-postgres-"))
        if self._user:
            shutil.chown(self.directory, **self._user)
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [initdb, "-D", "data", *options],
            check=True,
            capture_output=True,
            cwd=self.directory,
            **self._user,
        )
        self.start()
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self):
        options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-N", "200"]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [find_postgres_program("postgres"), "-D", "data", *options]
                + ([] if self.durable else ["-F"]),
                cwd=self.directory,
                stderr=log,
                **self._user,
            )
        wait_until(self._accepts_connections, "PostgreSQL")

    def _accepts_connections(self):
        import psycopg

        assert self.process.poll() is None, (self.directory / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError):
            self.execute_sql("SELECT 1")
            return True
        return False

    def signal_all(self, number):
        """Send a signal to every backend, and then to the server. Returns the backends."""
        import psutil

        self.process.send_signal(signal.SIGSTOP)
        backends = psutil.Process(self.process.pid).children()
        for backend in backends:
            with contextlib.suppress(psutil.NoSuchProcess):
                backend.send_signal(number)
        self.process.send_signal(number)
        return backends

    def kill(self):
        """kill -9 of the server and of every backend. `start` recovers from it."""
        backends = self.signal_all(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not any(map(_is_alive, backends)), "the backends to die")

    def get_url(self, name):
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def execute_sql(self, statement):
        import psycopg

        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def create_database(self, name=None, template="template0"):
        name = name or f"test_{uuid.uuid4().hex}"
        self.execute_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.get_url(name)

    def drop_database(self, url):
        self.execute_sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


def _is_alive(process):
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """One `corepair serve`, with `url`, `token`, `process`, `log` and an admin's `client`."""

    def __init__(self, database_url, directory, *arguments, **environment):
        import httpx

        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = ADMIN_TOKEN
        self.log = Path(directory) / f"serve-{self.port}.log"
        self.command = [*COREPAIR, "serve", "--port", str(self.port), "--database", database_url]
        self.command += arguments
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(REPOSITORY / "src"),
            "COREPAIR_ADMIN_TOKEN": ADMIN_TOKEN,
            **environment,
        }
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def start(self, wait=True):
        """Also after `kill`, on the same port."""
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                env=self.environment,
                cwd=self.log.parent,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self):
        wait_until(self._is_ready, "corepair serve")
        return self

    def _is_ready(self):
        import httpx

        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/readyz").is_success
        return False

    def kill(self):
        """kill -9 of the server and of what it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        self.client.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()
