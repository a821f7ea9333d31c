"""Restricts a tenant token to its own tenant, and hides other tenants and hosts from it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from fastapi import Query

from corepair.api.fields import Name
from corepair.api.routing import allow_roles
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import VMRecord, VMSpec

Viewer = Annotated[Principal, allow_roles("admin", "reader", "scheduler", "tenant")]
Placer = Annotated[Principal, allow_roles("admin", "scheduler", "tenant")]
Scheduler = Annotated[Principal, allow_roles("admin", "scheduler")]
TenantQuery = Annotated[Name | None, Query(description="Filter by tenant.")]

_CAPACITY_ERROR_CODES = ("no_host_fits", "awaiting_sync", "conflict")


def resolve_tenant(caller: Principal, requested_tenant: str | None) -> str | None:
    """Return the tenant that the request is scoped to, or None if it is unscoped.

    A tenant token that names another tenant gets `forbidden` whether or not that tenant exists.
    """
    if caller.tenant is not None and requested_tenant not in (None, caller.tenant):
        raise Problem("forbidden", "this token is bound to another tenant")
    return caller.tenant or requested_tenant


def find_vm(cache: FleetCache, caller: Principal, name: str, tenant: str | None) -> VMRecord:
    """Look up a VM by id or name, and for operators also by key.

    `tenant` is required if several tenants use `name`.
    """
    tenant = resolve_tenant(caller, tenant)
    record = cache.vms.get(name)
    if record is not None and tenant in (None, record.tenant):
        return record
    if tenant is not None:
        matches = [cache.find_vm_by_name(tenant, name)]
    else:
        matches = [cache.vms_by_key.get(name), *cache.suffixed_vms.get(name, {}).values()]
    records_by_id = {match.id: match for match in matches if match is not None}
    if not records_by_id:
        raise build_not_found_error("VM", name)
    if len(records_by_id) > 1:
        detail = f'{len(records_by_id)} VMs are named "{name}"; add ?tenant=, or use the VM\'s id'
        raise Problem("ambiguous_name", detail)
    return records_by_id.popitem()[1]


def require_write_access(caller: Principal, record: VMRecord) -> VMRecord:
    """Reject a tenant's write to a VM that it did not create.

    It could otherwise release the allocation, and stop the billing, of a VM that keeps running.
    """
    if caller.tenant is not None and record.origin != "tenant":
        raise Problem("forbidden", f'VM "{record.name}" is managed by the operator')
    return record


def require_quota(
    cache: FleetCache, service: Service, caller: Principal, specs: Sequence[VMSpec]
) -> None:
    """Call it before placing `specs`, so that a request over quota reveals no capacity."""
    if caller.tenant is None:
        return
    if service.get_settings(OpenStackSettings).openstack_cloud:
        # Any member of a Keystone project has a tenant's token.
        raise Problem("forbidden", "in this cloud, tenants boot their VMs through Nova")
    settings, records = service.settings, cache.vms_by_tenant.get(caller.tenant, {}).values()
    placed_specs = {vm.name: vm.spec for vm in records if vm.origin == "tenant" and vm.host}
    new_specs = {spec.name: spec for spec in specs if spec.name not in placed_specs}
    if not new_specs:
        return
    all_specs = [*placed_specs.values(), *new_specs.values()]
    totals = [
        ("vCPUs", sum(spec.vcpus for spec in all_specs), settings.tenant_quota_vcpus),
        ("MB", sum(spec.memory_mb for spec in all_specs), settings.tenant_quota_memory_mb),
    ]
    # The size at which a hard anti-affinity group stops fitting is the number of hosts or racks.
    member_counts = Counter(name for spec in all_specs for name in spec.groups)
    for name in sorted({name for spec in new_specs.values() for name in spec.groups}):
        record = cache.groups.get(name)
        if record is None or record.tenant != caller.tenant:
            continue
        if record.group.policy == "anti-affinity" and not record.group.soft:
            quota = settings.tenant_quota_group_members * record.group.max_per_scope
            totals.append((f'members of group "{name}"', member_counts[name], quota))
    for unit, total, quota in totals:
        if total > quota:
            raise Problem("over_quota", f"the total would be {total:,} {unit}; quota: {quota:,}")


@contextmanager
def redact_capacity_errors(caller: Principal) -> Iterator[None]:
    """Remove the fleet's size and state, and the rejected VM's name, from a tenant's errors."""
    try:
        yield
    except Problem as problem:
        if caller.tenant is None or problem.code not in _CAPACITY_ERROR_CODES:
            raise
        raise Problem(problem.code, "no capacity is available for this request") from None
