"""The audit log. Each entry is written in the transaction that it describes."""

from typing import Any

import msgspec
from sqlalchemy import Connection

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.core import audit_log
from corepair.control.runtime.logs import request_id


def build_audit_row(
    actor: str, action: str, subject: str, details: dict[str, Any]
) -> dict[str, Any]:
    return {
        "at": get_utc_now(),
        "actor": actor,
        "action": action,
        "subject": subject,
        "details": msgspec.json.encode(details).decode(),
        "request_id": request_id.get(),
    }


def write_audit_entry(
    connection: Connection, actor: str, action: str, subject: str, /, **details: Any
) -> None:
    """`action` has the form noun.verb, such as "token.revoke".

    In a `FleetTransaction`, call its `add_audit_entry` instead.
    """
    connection.execute(audit_log.insert(), build_audit_row(actor, action, subject, details))
