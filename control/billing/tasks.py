"""The periodic tasks and lifespan hooks of billing."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from corepair.control.billing.report import resolve_zone
from corepair.control.billing.report_pool import ReportPool
from corepair.control.billing.retention import expire_oldest_day
from corepair.control.billing.roll_up import roll_up_samples
from corepair.control.billing.settings import BillingSettings
from corepair.control.billing.spans import update_spans
from corepair.control.db.tables import to_ms
from corepair.control.service import Service


def apply_new_ledger_entries(service: Service) -> None:
    """Update the usage spans ahead of reports, which then have few entries left to apply."""
    update_spans(service.database)


def compact_samples(service: Service) -> None:
    """Roll up the samples of completed hours, and expire the oldest hourly records."""
    now_ms = to_ms(service.store.clock())
    roll_up_samples(service.database, now_ms)
    expire_oldest_day(service.database, now_ms, resolve_zone(service))


@contextmanager
def validate_billing_settings(service: Service) -> Iterator[None]:
    """Fail at startup on an invalid setting, instead of at the first report."""
    service.get_settings(BillingSettings)
    yield


@contextmanager
def open_report_pool(service: Service) -> Iterator[None]:
    with closing(service.get_singleton(ReportPool)):
        yield
