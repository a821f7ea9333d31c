"""Reads and writes the `agents` table."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Table, bindparam, select
from sqlalchemy.dialects import postgresql, sqlite

from corepair.agents.protocol import AgentReport
from corepair.control.db.database import split_into_chunks
from corepair.control.db.tables.agents import agents

_SELECT_BY_HOST = select(agents).where(agents.c.host == bindparam("name"))
_LOCK_BY_HOST = _SELECT_BY_HOST.with_for_update()
_UPDATE_BY_HOST = agents.update().where(agents.c.host == bindparam("name"))
_REPORT_DECODER = msgspec.json.Decoder(AgentReport)
_FINDINGS_SINCE_DECODER = msgspec.json.Decoder(dict[str, datetime])


@dataclass(frozen=True, slots=True)
class AgentRecord:
    host: str
    enrolled_at: datetime | None
    seen_at: datetime | None
    report: AgentReport | None
    findings_since: dict[str, datetime]
    holds_newer_policy: bool


def decode_agent_row(row: Row[Any]) -> AgentRecord:
    return AgentRecord(
        row.host,
        row.enrolled_at,
        row.seen_at,
        _REPORT_DECODER.decode(row.report) if row.report else None,
        _FINDINGS_SINCE_DECODER.decode(row.findings_since or "{}"),
        row.held_lineage is not None,
    )


def read_agents(
    connection: Connection, hosts: Sequence[str] | None = None
) -> dict[str, AgentRecord]:
    queries = [select(agents)]
    if hosts is not None:
        queries = [
            select(agents).where(agents.c.host.in_(chunk)) for chunk in split_into_chunks(hosts)
        ]
    return {
        row.host: decode_agent_row(row) for query in queries for row in connection.execute(query)
    }


def find_agent_row(connection: Connection, host: str) -> Row[Any] | None:
    return connection.execute(_SELECT_BY_HOST, {"name": host}).first()


def insert_if_absent(connection: Connection, table: Table, **values: Any) -> None:
    insert = postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert
    connection.execute(insert(table).on_conflict_do_nothing(), values)


def lock_agent_row(connection: Connection, host: str) -> Row[Any]:
    """Inserts a missing row, since an admin can issue an agent token without an enrolment."""
    if (row := connection.execute(_LOCK_BY_HOST, {"name": host}).first()) is not None:
        return row
    lineage = secrets.token_hex(8)
    insert_if_absent(connection, agents, host=host, lineage=lineage, serial=0, policy_digest="")
    return connection.execute(_LOCK_BY_HOST, {"name": host}).one()


def update_agent_row(connection: Connection, host: str, **values: Any) -> None:
    connection.execute(_UPDATE_BY_HOST, {"name": host, **values})
