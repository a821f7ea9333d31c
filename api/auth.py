"""Authenticates requests by corepair token or Keystone token, and applies rate limits."""

import re
import time

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from corepair.api.limits import RateLimiter
from corepair.control.auth.keystone import fetch_keystone_principal
from corepair.control.auth.tokens import (
    TOKEN_PREFIX,
    Principal,
    compute_digest,
    find_principal,
    get_configured_admin_token,
)
from corepair.control.db.tables import get_utc_now
from corepair.control.errors import Problem
from corepair.control.service import Service

MAX_CACHED_TOKENS = 100_000
_KEYSTONE_TOKEN = re.compile(r"[A-Za-z0-9_.=%+/-]{32,8192}")


class RequestAuthenticator:
    """Resolves and caches tokens. There is one instance per process."""

    def __init__(self, service: Service) -> None:
        self._service = service
        settings = service.settings
        admin_token = get_configured_admin_token(settings)
        self._admin_token_digest = compute_digest(admin_token) if admin_token else None
        self._cache: dict[str, tuple[float, Principal]] = {}
        self._failed_login_limit = RateLimiter(settings.failed_logins_per_second)
        self._operator_limit = RateLimiter(settings.requests_per_second)
        self._tenant_limit = RateLimiter(settings.tenant_requests_per_second)

    async def authenticate_request(self, request: Request) -> Principal:
        """Return the request's principal. Raise `unauthenticated` or `rate_limited` otherwise."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            secret = request.headers.get("x-auth-token", "")
        principal = None
        if secret := secret.strip():
            principal = await self.resolve_token(secret, request)
        if principal is None:
            detail = "the token is unknown, expired or revoked"
            raise Problem(
                "unauthenticated", detail if secret else "send Authorization: Bearer TOKEN"
            )
        self.enforce_rate_limit(principal)
        return principal

    def enforce_rate_limit(self, principal: Principal) -> None:
        """Count one request, or raise `rate_limited`. All tokens of a tenant share one bucket."""
        limit = self._operator_limit if principal.tenant is None else self._tenant_limit
        limit.check_limit(principal.tenant or principal.actor)
        limit.record_requests(principal.tenant or principal.actor)

    def charge_vms_to_rate_limit(self, principal: Principal, vm_count: int) -> None:
        """Count `vm_count` requests for a tenant, because bulk writes delay all other writers."""
        if principal.tenant is not None:
            self._tenant_limit.record_requests(principal.tenant, vm_count)

    async def resolve_token(self, secret: str, request: Request) -> Principal | None:
        """Return the principal of token `secret`, or None if it is invalid.

        Failed lookups are rate-limited per client address; valid corepair tokens still pass.
        """
        settings = self._service.settings
        digest = compute_digest(secret)
        cache_expiry, principal = self._cache.get(digest, (0, None))
        if principal and time.monotonic() < cache_expiry:
            return (
                principal
                if not principal.expires_at or get_utc_now() < principal.expires_at
                else None
            )
        was_cached, lookup_time = principal is not None, time.monotonic()
        principal = await run_in_threadpool(self._read_stored_principal, digest)
        ttl_seconds = settings.token_cache_seconds
        client_address = request.client.host if request.client else ""
        if principal is None and not was_cached:
            self._failed_login_limit.check_limit(client_address)
        if principal is None and settings.keystone_url and _is_keystone_token_format(secret):
            try:
                principal = await run_in_threadpool(fetch_keystone_principal, settings, secret)
            except Problem:
                self._failed_login_limit.record_requests(client_address)
                raise
            ttl_seconds = settings.keystone_cache_seconds
        if principal is None:
            self._cache.pop(digest, None)
            self._failed_login_limit.record_requests(client_address)
            return None
        if len(self._cache) >= MAX_CACHED_TOKENS:
            self._cache.clear()
        self._cache[digest] = lookup_time + ttl_seconds, principal
        return principal

    def _read_stored_principal(self, digest: str) -> Principal | None:
        with self._service.database.read() as connection:
            return find_principal(
                connection, digest, allow_suspended=digest == self._admin_token_digest
            )

    def evict_token(self, token_id: str) -> None:
        """Remove `token_id` from the cache, so that this process applies a revocation at once."""
        for digest, (_, principal) in list(self._cache.items()):
            if principal.token_id == token_id:
                self._cache.pop(digest, None)


def _is_keystone_token_format(secret: str) -> bool:
    return not secret.startswith(TOKEN_PREFIX) and _KEYSTONE_TOKEN.fullmatch(secret) is not None
