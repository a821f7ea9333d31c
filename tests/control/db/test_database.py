import pytest
from sqlalchemy import func, select

from corepair.control.db.database import COPY_MIN_ROWS, insert_rows, parse_database_url
from corepair.control.db.tables.core import audit_log
from corepair.control.state.audit import build_audit_row
from corepair.placement.errors import InputError


def count_audit_rows(connection):
    return connection.scalar(select(func.count()).select_from(audit_log))


def write_rows(service, row_count):
    with service.database.write() as connection:
        insert_rows(
            connection, audit_log, [build_audit_row("tab\t\\N", "test", "x", {})] * row_count
        )


@pytest.mark.parametrize("row_count", [0, 1, COPY_MIN_ROWS])
def test_insert_rows_stores_values_verbatim_for_any_row_count(service, row_count):
    write_rows(service, row_count)
    with service.database.read() as connection:
        actors = connection.scalars(select(audit_log.c.actor).filter_by(action="test")).all()
    assert actors == ["tab\t\\N"] * row_count


def test_read_transaction_sees_one_snapshot(service):
    with service.database.read() as connection:
        before = count_audit_rows(connection)
        write_rows(service, 1)
        assert count_audit_rows(connection) == before


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2"])
def test_parse_url_accepts_postgresql_schemes_and_keeps_explicit_options(scheme):
    url = parse_database_url(f"{scheme}://u@db/x?connect_timeout=9")
    assert (url.drivername, url.query["connect_timeout"]) == ("postgresql+psycopg", "9")


@pytest.mark.parametrize("url", ["corepair.db", "sqlite://", "postgresql://db:port/x"])
def test_parse_url_rejects_an_invalid_url_with_an_example(url):
    with pytest.raises(InputError, match="write sqlite:///"):
        parse_database_url(url)
