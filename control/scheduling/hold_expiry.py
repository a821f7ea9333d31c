"""Releases the holds of VMs and moves whose `expires_at` has passed."""

from datetime import datetime

from sqlalchemy import select

from corepair.control.db.tables.openstack import sync_state
from corepair.control.scheduling.claims import release_hold
from corepair.control.scheduling.migrations import abort_move
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import VMRecord


def expire_holds(service: Service) -> int:
    """Returns the number of released holds. Safe to run in several processes at once."""
    now = service.store.clock()
    with service.store.open_view() as cache:
        if not cache.deadlines or min(cache.deadlines.values()) > now:
            return 0
    synced_at = _read_last_sync_time(service) or now
    with service.store.open_view() as cache:
        if not _find_expired_holds(cache, now, synced_at):
            return 0
    with service.store.open_transaction("system") as transaction:
        expired = _find_expired_holds(transaction.cache, now, synced_at)
        for record in expired:
            release = release_hold if record.state == "held" else abort_move
            release(transaction, record, "expire")
    return len(expired)


def _read_last_sync_time(service: Service) -> datetime | None:
    cloud_name = service.get_settings(OpenStackSettings).openstack_cloud
    query = select(sync_state.c.synced_at).filter_by(cloud=cloud_name)
    with service.database.read() as connection:
        synced_at: datetime | None = connection.scalar(query)
    return synced_at


def _find_expired_holds(cache: FleetCache, now: datetime, synced_at: datetime) -> list[VMRecord]:
    """Only a sync confirms Nova's holds, so one expires only after a sync past its deadline."""
    return [
        cache.vms[vm_id]
        for vm_id, deadline in cache.deadlines.items()
        if deadline <= (min(now, synced_at) if cache.vms[vm_id].origin == "nova" else now)
    ]
