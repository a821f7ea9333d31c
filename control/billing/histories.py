"""Loads the history of each host's configuration."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgspec
from sqlalchemy import Connection, select

from corepair.control.billing.queries import build_in_condition
from corepair.control.db.tables.core import host_history
from corepair.placement.model import Host

T = TypeVar("T")
History = Mapping[str, Sequence[tuple[int, T]]]
"""For each name, its values with their effective times, oldest first."""

_decode_host = lru_cache(maxsize=20_000)(msgspec.json.Decoder(Host).decode)


class HostVersion(NamedTuple):
    host: Host
    adopted: bool = True


def list_historical_hosts(connection: Connection) -> Sequence[str]:
    return connection.scalars(select(host_history.c.name).distinct().order_by("name")).all()


def load_host_histories(connection: Connection, names: Collection[str]) -> History[HostVersion]:
    columns = host_history.c
    query = select(columns.name, columns.effective_ms, columns.document, columns.adopted).where(
        columns.document.is_not(None), build_in_condition(connection, columns.name, names)
    )
    histories = defaultdict(list)
    for name, since, text, adopted in connection.execute(
        query.order_by(columns.effective_ms, columns.id)
    ):
        histories[name].append((since, HostVersion(_decode_host(text), adopted)))
    return dict(histories)
