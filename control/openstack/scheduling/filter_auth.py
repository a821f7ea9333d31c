"""Records 401 and 403 responses to the Nova filter, which then schedules by its cached policy.

They are written to the audit log, so that every replica reports them. The caller is not
authenticated, so each process writes at most one entry per `RECORD_INTERVAL_SECONDS`.
"""

import time
from datetime import timedelta

from sqlalchemy import select

from corepair.control.db.tables.core import audit_log
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry

ACTION = "openstack.reject_token"
SUBJECT = "nova-filter"
RECORD_INTERVAL_SECONDS = 60
REPORT_WINDOW = timedelta(minutes=5)


class FilterAuthRecorder:
    """One instance per process: `service.part(FilterAuthRecorder)`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._next_record_at = 0.0

    def record_failure(self, address: str, reason: str) -> None:
        if time.monotonic() >= self._next_record_at:
            self._next_record_at = time.monotonic() + RECORD_INTERVAL_SECONDS
            with self._service.database.write() as connection:
                write_audit_entry(
                    connection, "system", ACTION, SUBJECT, address=address, reason=reason
                )


def is_filter_auth_failing(service: Service) -> bool:
    """Whether a filter's token was rejected within `REPORT_WINDOW`."""
    entries = select(audit_log.c.id).filter_by(subject=SUBJECT, action=ACTION)
    recent = entries.where(audit_log.c.at >= service.store.clock() - REPORT_WINDOW)
    with service.database.read() as connection:
        return connection.execute(recent.limit(1)).first() is not None
