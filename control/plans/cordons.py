"""Cordons that approved plans put on the hosts that they drain.

`HostRecord.cordons` stores the id of each such plan, separately from the operator's `maintenance`
flag and the declared state, so that cancelling a plan removes only its own cordon.
"""

from collections.abc import Collection

from corepair.control.db.tables.jobs import plans
from corepair.control.inventory.hosts import set_maintenance
from corepair.control.jobs.records import to_json
from corepair.control.plans.repository import OPEN_STATES, StoredPlan, find_plans, update_plan
from corepair.control.service import Service
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord, replace
from corepair.control.state.transaction import FleetTransaction

_ACTIVATED_HOSTS = "activated_hosts"
"""The key in an open plan's summary for hosts whose cordon an operator removed."""


def _find_uncordoned_hosts(cache: FleetCache, plan: StoredPlan) -> list[str]:
    activated = plan.summary.get(_ACTIVATED_HOSTS, ())
    names = dict.fromkeys(name for name in plan.request["hosts"] if name not in activated)
    return [
        name for name in names if name in cache.hosts and plan.id not in cache.hosts[name].cordons
    ]


def add_cordons(transaction: FleetTransaction, plan: StoredPlan) -> None:
    """Cordon the hosts that `plan` drains. Idempotent."""
    for name in _find_uncordoned_hosts(transaction.cache, plan):
        record = transaction.cache.hosts[name]
        transaction.put_host(replace(record, cordons=(*record.cordons, plan.id)))
        transaction.add_audit_entry("host.cordon", name, plan=plan.id)


def remove_cordons(transaction: FleetTransaction, name: str, plan_ids: Collection[int]) -> None:
    """Remove the cordons of `plan_ids` from host `name`, if it has any."""
    if (record := transaction.cache.hosts.get(name)) is None:
        return
    if removed := [plan_id for plan_id in record.cordons if plan_id in plan_ids]:
        remaining_cordons = tuple(plan_id for plan_id in record.cordons if plan_id not in removed)
        transaction.put_host(replace(record, cordons=remaining_cordons))
        transaction.add_audit_entry("host.uncordon", name, plans=removed)


def cancel_cordons(transaction: FleetTransaction, plan: StoredPlan) -> None:
    """Remove the cordons of `plan`. The OpenStack executor removes its own, after re-enabling the
    hosts in Nova.
    """
    if plan.executor == "openstack":
        add_cordons(transaction, plan)
        return
    for name in plan.request["hosts"]:
        remove_cordons(transaction, name, [plan.id])


def restore_missing_cordons(service: Service) -> None:
    """Add the cordons of open plans approved by version 0.1.0, and those of recreated hosts."""
    is_open = plans.c.state.in_(OPEN_STATES)
    with service.database.read() as connection:
        open_plans = find_plans(connection, is_open)
    with service.store.open_view() as cache:
        if not any(_find_uncordoned_hosts(cache, plan) for plan in open_plans):
            return
    with service.store.open_transaction("system") as transaction:
        for plan in find_plans(transaction.connection, is_open):
            add_cordons(transaction, plan)


def activate_host(transaction: FleetTransaction, record: HostRecord, *, has_cloud: bool) -> None:
    """End the operator's maintenance and remove the cordons. A running plan continues.

    The OpenStack executor removes the cordons of its open and cancelled plans itself, because it
    must also update the compute service.
    """
    removable = set(record.cordons)
    for plan in find_plans(transaction.connection, plans.c.id.in_(record.cordons)):
        is_open = plan.state in OPEN_STATES
        if has_cloud and plan.executor == "openstack" and (is_open or plan.state == "cancelled"):
            removable.remove(plan.id)
        elif is_open:
            activated = [*plan.summary.get(_ACTIVATED_HOSTS, ()), record.name]
            summary = to_json(plan.summary | {_ACTIVATED_HOSTS: activated})
            update_plan(transaction.connection, plan.id, summary=summary)
    set_maintenance(transaction, record, False)
    remove_cordons(transaction, record.name, removable)
