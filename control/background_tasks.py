"""The startup corrections and background threads that each API process runs on the fleet."""

from collections.abc import Iterator
from contextlib import contextmanager

from corepair.control.jobs.repair_requests import request_repair_if_needed
from corepair.control.runtime.threads import run_in_background
from corepair.control.scheduling.hold_expiry import expire_holds
from corepair.control.service import Service
from corepair.control.tiers.billed_boundary_backfill import (
    correct_overbilled_vms,
    find_overbilled_vms,
)
from corepair.control.tiers.timeline import read_default_tier
from corepair.control.tiers.updates import apply_default_tier, preview_default_tier_update

POLL_SECONDS = 0.5
PRUNE_SECONDS = 600


@contextmanager
def run_background_tasks(service: Service) -> Iterator[None]:
    _apply_default_tier_setting(service)
    _backfill_billed_boundaries(service)
    with (
        run_in_background(
            "watchdog", service.database.abort_unresponsive_connections, POLL_SECONDS
        ),
        run_in_background("fleet", lambda: _refresh_fleet(service), POLL_SECONDS, POLL_SECONDS),
        run_in_background("journal", service.store.prune_journal, PRUNE_SECONDS),
    ):
        yield


def _apply_default_tier_setting(service: Service) -> None:
    with service.store.open_view() as cache:
        outdated_vms = preview_default_tier_update(cache)
        default_tier = cache.default_tier
    with service.database.read() as connection:
        recorded_default_tier = read_default_tier(connection)
    if outdated_vms or recorded_default_tier != default_tier:
        with service.store.open_transaction("system") as transaction:
            request_repair_if_needed(transaction, apply_default_tier(transaction))


def _backfill_billed_boundaries(service: Service) -> None:
    with service.store.open_view() as cache, service.database.read() as connection:
        overbilled_vms = find_overbilled_vms(cache, connection)
    if overbilled_vms:
        with service.store.open_transaction("system") as transaction:
            correct_overbilled_vms(transaction)


def _refresh_fleet(service: Service) -> None:
    """Expire holds, refresh the cache, and build its ClusterState ahead of the next request."""
    expire_holds(service)
    with service.store.open_view(max_age=POLL_SECONDS) as cache:
        _ = cache.cluster_state
