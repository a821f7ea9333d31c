"""Dashboard sessions. Each represents the token that opened it, and is valid only while that is.

The browser holds only a random secret. The database holds the digest of the secret, and the token
encrypted with AES-GCM under a key derived from the secret. Neither a cookie nor a database dump
reveals the token, and every request can still validate it, with Keystone too.
"""

import secrets
from datetime import timedelta

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from sqlalchemy import ColumnElement, select

from corepair.control.auth.tokens import compute_digest
from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.sessions import sessions
from corepair.control.service import Service

SESSION_LIFETIME = timedelta(hours=12)

_NONCE = bytes(12)
"""A constant is safe because each key encrypts exactly one message."""


def open_session(service: Service, token: str, *, as_ticket: bool = False) -> str:
    """Returns the secret of a new session. A ticket is valid for one call of `redeem_ticket`."""
    secret = secrets.token_urlsafe(32)
    row = {
        "digest": compute_digest(secret),
        "sealed_token": _create_cipher(secret).encrypt(_NONCE, token.encode(), None),
        "is_ticket": as_ticket,
        "expires_at": get_utc_now() + SESSION_LIFETIME,
    }
    with service.database.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.expires_at <= get_utc_now()))
        connection.execute(sessions.insert(), row)
    return secret


def read_session_token(service: Service, secret: str) -> str | None:
    """None if the session is unknown, expired or fails decryption."""
    query = select(sessions.c.sealed_token).where(_match_session(secret, is_ticket=False))
    with service.database.read() as connection:
        return _decrypt_token(connection.scalar(query), secret)


def redeem_ticket(service: Service, secret: str) -> str | None:
    """Delete the ticket and return its token, or None as in `read_session_token`."""
    delete = sessions.delete().where(_match_session(secret, is_ticket=True))
    with service.database.write() as connection:
        return _decrypt_token(connection.scalar(delete.returning(sessions.c.sealed_token)), secret)


def close_session(service: Service, secret: str) -> None:
    with service.database.write() as connection:
        connection.execute(sessions.delete().where(sessions.c.digest == compute_digest(secret)))


def _match_session(secret: str, *, is_ticket: bool) -> ColumnElement[bool]:
    return (
        (sessions.c.digest == compute_digest(secret))
        & (sessions.c.is_ticket == is_ticket)
        & (sessions.c.expires_at > get_utc_now())
    )


def _create_cipher(secret: str) -> AESGCM:
    """HKDF makes the key independent of the stored SHA-256 digest of `secret`."""
    kdf = HKDF(SHA256(), length=32, salt=None, info=b"corepair session")
    return AESGCM(kdf.derive(secret.encode()))


def _decrypt_token(ciphertext: bytes | None, secret: str) -> str | None:
    if ciphertext is None:
        return None
    try:
        return _create_cipher(secret).decrypt(_NONCE, ciphertext, None).decode()
    except InvalidTag:
        return None
