"""`corepair serve`: the API, on SQLite unless given a PostgreSQL URL."""

import os
import resource
import signal
import socket
import ssl
import sys
import tempfile
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

import click

from corepair.cli.database_errors import translate_database_errors
from corepair.cli.options import export_settings
from corepair.cli.parsing import Command
from corepair.placement.errors import InputError, format_unknown_name

if TYPE_CHECKING:
    from corepair.control.service import Service
    from corepair.control.settings import Settings

GRACEFUL_SHUTDOWN_SECONDS = 10
MAX_OPEN_FILES = 10_240
"""The soft limit to set if there is no hard limit, as on macOS, which rejects higher values."""


@click.command(
    "serve",
    cls=Command,
    epilog="Each option can also be set in the environment, as COREPAIR_DATABASE and so on.",
)
@click.option(
    "--database",
    metavar="URL",
    help="postgresql://user:password@host/name, or sqlite:///corepair.db (the default)",
)
@click.option("--bind", "--host", metavar="ADDRESS", help="default: 127.0.0.1")
@click.option("--port", type=int, metavar="N", help="default: 8000")
@click.option("--workers", type=int, metavar="N", help="API processes; default: 1")
def command(**options: str | int | None) -> int:
    export_settings(**options)
    # The default SIGTERM action would skip cleanup, also when uvicorn re-raises the signal.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        # PROMETHEUS_MULTIPROC_DIR must be set before prometheus_client is imported.
        metrics_directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="corepair-metrics-")
        )
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory

        from corepair.control.registry import SERVER_HOOKS
        from corepair.control.runtime.logs import configure_logging
        from corepair.control.settings import Settings, read_settings

        settings = read_settings(Settings)
        configure_logging(settings.log_level)
        _check_certificate(settings)
        _raise_open_file_limit()
        listener = stack.enter_context(_bind_listener(settings))
        service = stack.enter_context(closing(_open_service(settings)))
        for lifetime in SERVER_HOOKS:
            stack.enter_context(lifetime(service))
        service.database.close()
        return _run_server(settings, listener)


def _raise_open_file_limit() -> None:
    """Each agent keeps one connection open, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if 0 <= soft < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard))


def _check_certificate(settings: "Settings") -> None:
    if settings.tls_certificate or settings.tls_key:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_certificate or "", settings.tls_key)
        except OSError as error:
            raise InputError(f"COREPAIR_TLS_CERTIFICATE and COREPAIR_TLS_KEY: {error}") from None


def _bind_listener(settings: "Settings") -> socket.socket:
    """Runs before the first admin token is printed, so that a port in use does not lose it."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(
            settings.bind, settings.port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        endpoint = f"{settings.bind} port {settings.port}"
        raise InputError(f"cannot listen on {endpoint}: {error.strerror}") from None
    listener.set_inheritable(True)
    return listener


def _open_service(settings: "Settings") -> "Service":
    from sqlalchemy import select

    from corepair.control.auth.tokens import ensure_first_admin
    from corepair.control.db.tables.core import tiers
    from corepair.control.service import Service
    from corepair.placement.model import BUILT_IN_TIERS

    with translate_database_errors():
        service = Service.open(settings)
        with service.database.read() as connection:
            tier_names = [*BUILT_IN_TIERS, *connection.scalars(select(tiers.c.name))]
        if settings.default_tier not in tier_names:
            reason = format_unknown_name("tier", settings.default_tier, tier_names)
            raise InputError(f"COREPAIR_DEFAULT_TIER: {reason}")
        if secret := ensure_first_admin(service):
            print(f"Admin token, shown only this once: {secret}", flush=True)
    return service


def _run_server(settings: "Settings", listener: socket.socket) -> int:
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    config = uvicorn.Config(
        "corepair.api.app:create_app_from_environment",
        factory=True,
        workers=settings.workers,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=GRACEFUL_SHUTDOWN_SECONDS,
        timeout_worker_healthcheck=60,
        ssl_certfile=settings.tls_certificate,
        ssl_keyfile=settings.tls_key,
    )
    listener.listen(config.backlog)  # Connections queue while the fleet loads.
    address, port = listener.getsockname()[:2]
    address = f"[{address}]" if ":" in address else address
    print(f"Serving on {'https' if config.is_ssl else 'http'}://{address}:{port}", flush=True)
    server = uvicorn.Server(config)
    if settings.workers > 1:
        Multiprocess(config, sockets=[listener]).run()
        return 0
    server.run([listener])
    return 0 if server.started else 1
