"""Validates Keystone tokens, and maps their roles to the service's."""

import logging
from datetime import datetime
from typing import Any

import requests

from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem
from corepair.control.settings import Role, Settings

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 5
_STRONGEST_FIRST: tuple[Role, ...] = ("admin", "scheduler", "reader")


def fetch_keystone_principal(settings: Settings, secret: str) -> Principal | None:
    """None if Keystone rejects the token. It validates itself, so no service user is needed."""
    assert settings.keystone_url is not None
    url = settings.keystone_url.rstrip("/").removesuffix("/v3") + "/v3/auth/tokens?nocatalog"
    try:
        response = requests.get(
            url,
            headers={"X-Auth-Token": secret, "X-Subject-Token": secret},
            timeout=TIMEOUT_SECONDS,
            verify=settings.keystone_ca_file or True,
            allow_redirects=False,
        )
        if response.status_code in (400, 401, 403, 404):
            return None
        response.raise_for_status()
        return _build_principal(settings, response.json()["token"])
    except (requests.RequestException, KeyError, TypeError, ValueError) as error:
        log.warning("Keystone unavailable: %r", error)
        raise Problem("keystone_unavailable", "Keystone could not check the token") from error


def _build_principal(settings: Settings, token: dict[str, Any]) -> Principal:
    """Cloud-wide roles apply only in system scope or in one of `keystone_admin_projects`.

    Every project member also has Keystone's `reader` role, and must not see other tenants.
    """
    actor = f"keystone:{token['user']['name']} ({token['user']['id']})"
    expires_at = datetime.fromisoformat(token["expires_at"])
    names = {role["name"] for role in token.get("roles", ())}
    project = token.get("project", {}).get("id")
    if token.get("system", {}).get("all") or project in settings.keystone_admin_projects:
        granted = {settings.keystone_roles.get(name) for name in names}
        for role in _STRONGEST_FIRST:
            if role in granted:
                return Principal(actor, role, expires_at=expires_at)
    if project is not None and names.intersection(settings.keystone_tenant_roles):
        return Principal(actor, "tenant", tenant=project, expires_at=expires_at)
    raise Problem("forbidden", "no role of this Keystone token, in its scope, maps to one here")
