"""Data from before the ledger took corrections."""

import zlib
from contextlib import closing
from datetime import UTC, datetime

import msgspec
import pytest

from corepair.control.billing.lines import decode_lines
from corepair.control.db import schema
from corepair.control.db.tables import to_ms
from corepair.control.db.tables.core import audit_log
from corepair.control.service import Service
from corepair.control.settings import Settings
from corepair.control.tiers.timeline import read_tier_timelines


@pytest.mark.parametrize("dialect", ["sqlite", "postgres"])
def test_upgrade_takes_tier_assignments_from_the_audit_log(request, tmp_path, dialect):
    url = f"sqlite:///{tmp_path}/released"
    if dialect == "postgres":
        url = request.getfixturevalue("postgres").create_database()
    assigned_at = datetime(2026, 3, 1, tzinfo=UTC)
    row = {"at": assigned_at, "actor": "admin", "action": "tenant.save", "subject": "acme"}
    service = Service(Settings(database=url))
    with closing(service), service.database.write() as connection:
        schema.upgrade_schema(connection, "0006")
        connection.execute(audit_log.insert(), row | {"details": '{"tier": "host"}'})
        lowering = row | {"subject": "globex", "details": '{"tier": "host"}'}
        connection.execute(audit_log.insert(), lowering)
        connection.execute(audit_log.insert(), row | {"action": "vm.lower", "details": "{}"})
        schema.upgrade_schema(connection, "head")
        timelines = read_tier_timelines(connection, ["acme", "globex"], "vm")
    for tenant, lower_vms in (("acme", False), ("globex", True)):
        changes = [(c.effective_ms, c.tier.name, c.lower_vms) for c in timelines[tenant]]
        assert changes == [(0, "vm", False), (to_ms(assigned_at), "host", lower_vms)]


def test_lines_frozen_without_estimates_have_no_estimated_time():
    stored = {"version": 1, "labels": {"vm": ["web"]}, "amounts": {"charged": [7]}}
    blob = zlib.compress(msgspec.json.encode(stored))
    total = decode_lines([blob], ["vm"], ["charged", "estimated_ms"]).compute_totals()
    assert (total.charged, total.estimated_ms) == (7, 0)
