"""Mirrors the cordons of plans that OpenStack executes in the status of Nova's compute services.

A service's `disabled_reason` names the plan that disabled it. Once a plan has ended, its cordon is
removed and Nova's status alone keeps the host closed, so enabling the service reopens the host.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from corepair.control.db.tables.jobs import plans
from corepair.control.openstack.connection import ACTOR, get_cloud_client, get_nova_name
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient
from corepair.control.openstack.nova.records import ComputeService
from corepair.control.openstack.sync.host_sync import sync_host_states
from corepair.control.plans.cordons import remove_cordons, restore_missing_cordons
from corepair.control.plans.repository import OPEN_STATES, StoredPlan, find_plans
from corepair.control.service import Service
from corepair.control.state.records import HostRecord


def reconcile_drained_hosts(service: Service) -> None:
    """Disable the services of cordoned hosts, and enable those that a cancelled plan disabled."""
    restore_missing_cordons(service)
    if not (pending := _find_pending_hosts(service)):
        return
    cloud = get_cloud_client(service)
    services = queries.read_services(cloud)
    for record, owners in pending:
        compute_service = services.get(get_nova_name(record))
        if compute_service is not None and compute_service.status == "UNKNOWN":
            continue
        if compute_service is not None:
            compute_service = _update_status(cloud, compute_service, owners)
        with service.store.open_transaction(ACTOR) as transaction:
            if compute_service is not None:
                sync_host_states(transaction, {compute_service.host: compute_service})
            current = transaction.cache.hosts.get(record.name)
            is_closed = current is not None and current.declared.state != "active"
            ended = [plan for plan in owners if plan.state not in OPEN_STATES]
            plan_ids = [plan.id for plan in ended if is_closed or plan.state == "cancelled"]
            remove_cordons(transaction, record.name, plan_ids)


def _find_pending_hosts(service: Service) -> list[tuple[HostRecord, list[StoredPlan]]]:
    """The cordoned hosts whose service may need an update, each with the plans that cordon it."""
    with service.store.open_view() as cache:
        cordoned = [record for record in cache.hosts.values() if record.cordons]
    plan_ids = {plan_id for record in cordoned for plan_id in record.cordons}
    with service.database.read() as connection:
        owner_plans = find_plans(
            connection, plans.c.id.in_(plan_ids), plans.c.executor == "openstack"
        )
    pending = []
    for record in cordoned:
        owners = [plan for plan in owner_plans if plan.id in record.cordons]
        is_disabled = record.declared.state == "maintenance"
        if any(plan.state not in OPEN_STATES or not is_disabled for plan in owners):
            pending.append((record, owners))
    return pending


def _format_reason(plan: StoredPlan) -> str:
    return f"drained by corepair plan {plan.id}"


def _update_status(
    cloud: CloudClient, compute_service: ComputeService, owners: Sequence[StoredPlan]
) -> ComputeService:
    """Never changes a service that was disabled by anything other than one of `owners`."""
    is_disabled = compute_service.status == "disabled"
    own_reasons = [_format_reason(plan) for plan in owners]
    if is_disabled and compute_service.disabled_reason not in own_reasons:
        return compute_service
    holders = [plan for plan in owners if plan.state != "cancelled"]
    body = {"status": "enabled"}
    if holders:
        # Prefer an ended plan: it cannot be cancelled, so the service then stays disabled.
        holder = min(holders, key=lambda plan: plan.state in OPEN_STATES)
        body = {"status": "disabled", "disabled_reason": _format_reason(holder)}
    updated = replace(
        compute_service, status=body["status"], disabled_reason=body.get("disabled_reason")
    )
    if updated != compute_service:
        cloud.send_request("PUT", f"/os-services/{compute_service.id}", body=body)
    return updated
