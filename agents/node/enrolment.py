"""Enrols this host, and rotates its token."""

import ipaddress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from corepair.agents.client import ServiceClient
from corepair.agents.node.service_connection import create_client
from corepair.agents.node.state import Credentials, StateDirectory
from corepair.placement.errors import InputError


def _is_secure_transport(server: str) -> bool:
    parts = urlsplit(server)
    try:
        return parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname == "localhost"


def enrol_host(
    state: StateDirectory,
    server: str,
    host: str,
    secret: str,
    *,
    ca_file: Path | None,
    allow_http: bool,
) -> str:
    """Returns the host's name in the fleet."""
    if ca_file is not None and not ca_file.is_file():
        raise InputError(f"{ca_file}: no such file")
    ca_path = str(ca_file.absolute()) if ca_file else None
    client = ServiceClient(server, secret, ca_file=ca_path)
    if not allow_http and not _is_secure_transport(server):
        raise InputError(
            f"over {server}, anyone on the path could read the token and loosen the policy; "
            "use https, or pass --allow-http"
        )
    state.create_directory()
    response = client.request_json("POST", "/v1/agent/enrolment", {"host": host})
    credentials = Credentials(client.url, response["host"], response["token"], ca_path)
    state.save_credentials(credentials)
    return credentials.host


def rotate_token(state: StateDirectory) -> None:
    """Expires the old token only after saving the new one, so no failure locks the host out."""
    old = state.load_credentials()
    if old is None:
        raise InputError("this host is not enrolled; run `corepair-agent enrol`")
    new = replace(old, token=create_client(old).request_json("POST", "/v1/agent/tokens")["token"])
    state.save_credentials(new)
    create_client(new).request_json("DELETE", "/v1/agent/tokens")
