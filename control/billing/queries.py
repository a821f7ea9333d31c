"""SQL expressions that stay fast on PostgreSQL and SQLite with thousands of names."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Connection,
    Select,
    Table,
    func,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.dialects import postgresql, sqlite


def _build_text_array(names: Iterable[str]) -> ColumnElement[Any]:
    """The driver is slow to serialize a long array. Names cannot contain a line break."""
    return func.string_to_array("\n".join(names), "\n")


def _build_json_items(items: object) -> ColumnElement[Any]:
    return func.json_each(msgspec.json.encode(items).decode()).table_valued("value").c.value


def build_in_condition(
    connection: Connection, column: ColumnElement[str], names: Iterable[str]
) -> ColumnElement[bool]:
    """Like `in_`, but with one parameter for any number of names."""
    if connection.dialect.name == "postgresql":
        return column.in_(select(func.unnest(_build_text_array(sorted(names)))))
    return column.in_(select(_build_json_items(sorted(names))))


def build_key_condition(
    connection: Connection, table: Table, keys: Sequence[tuple[int, str, str]]
) -> ColumnElement[bool]:
    """For a table whose primary key is a number and two names."""
    if connection.dialect.name == "postgresql":
        numbers, *names = (_build_text_array(str(key[index]) for key in keys) for index in range(3))
        key_rows = select(*map(func.unnest, (numbers.cast(ARRAY(BigInteger)), *names)))
        return tuple_(*table.primary_key).in_(key_rows)
    # Given the same form, SQLite would search the index by the number alone.
    item, row = _build_json_items(keys), table.alias("candidate")
    parts = (
        part == func.json_extract(item, f"$[{index}]") for index, part in enumerate(row.primary_key)
    )
    return literal_column("rowid").in_(select(literal_column("candidate.rowid")).where(*parts))


def fetch_raw_rows(connection: Connection, query: Select[Any]) -> list[tuple[Any, ...]]:
    """Return the driver's tuples without wrapping them, which halves the time of a large read."""
    with connection.execute(query) as result:
        return list(result.cursor.fetchall())


def build_upsert(connection: Connection, table: Table) -> Any:
    """Return the dialect's INSERT, which supports ON CONFLICT."""
    return (postgresql if connection.dialect.name == "postgresql" else sqlite).insert(table)
