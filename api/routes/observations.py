"""Routes to record observed VM locations and to list constraint violations."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from corepair.api.fields import Name, RequestBody, Time, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Operator, ServiceDependency, create_router
from corepair.api.tenancy import Scheduler
from corepair.api.vm_schemas import EXAMPLE_VM, SettableState, SpecIn
from corepair.control.errors import Problem
from corepair.control.inventory.backdating import backdate_observations
from corepair.control.inventory.observations import (
    IgnoreReason,
    VMObservation,
    find_related_violations,
    record_observations,
)
from corepair.control.scheduling.claims import generate_vm_id
from corepair.control.state.cache import FleetCache
from corepair.control.state.ledger import read_last_entries
from corepair.control.state.records import VMRecord, VMState, replace
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import validate_spec
from corepair.placement.checker import Violation, find_violations
from corepair.placement.errors import InputError

router = create_router("VMs")

MAX_OBSERVED_VMS = 10_000
MAX_CLOCK_SKEW = timedelta(minutes=5)
"""A timestamp at most this far in the future counts as now. A later one is refused."""


class ObservedVMIn(SpecIn):
    """Omitted keys, such as `state`, `group` and `boundary`, keep a known VM's current values."""

    id: Name | None = None
    """Defaults to the id of the tenant's VM with this name. An id never changes tenant."""
    host: Name | None
    state: SettableState | None = None
    """By default, unchanged. A VM that was held or had no host becomes `running` on a host."""
    effective_at: Time | None = None
    """When this state took effect, for the ledger. Defaults to `seen_at`."""


class ObservationsIn(RequestBody):
    model_config = build_examples_config({"vms": [EXAMPLE_VM | {"name": "stray", "host": "cmp-1"}]})

    vms: Annotated[list[ObservedVMIn], Field(max_length=MAX_OBSERVED_VMS)]
    seen_at: Time | None = None
    """When the listing started. Entries for VMs that changed later are ignored. Defaults to each
    entry's `effective_at`, or else to the current time.
    """


class IgnoredEntry(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    index: int
    """The entry's index in the request's `vms`."""
    name: str
    tenant: str
    reason: IgnoreReason


class ObservationsOut(BaseModel):
    changed: list[str]
    ignored: list[IgnoredEntry]
    violations: list[Violation]


def _reject_future_time(field: str, timestamp: datetime | None, now: datetime) -> None:
    if timestamp is not None and timestamp > now + MAX_CLOCK_SKEW:
        raise InputError(
            f"{field} {timestamp.isoformat()} is in the future; "
            f"the service's time is {now.isoformat(timespec='seconds')}"
        )


def _find_known_vm(
    cache: FleetCache, entry: ObservedVMIn, deleted_vms: Mapping[str, Any]
) -> VMRecord | None:
    """Raises a Problem if `entry.id` is another tenant's, or `entry.name` is another VM's."""
    same_name_record = cache.find_vm_by_name(entry.tenant, entry.name)
    if entry.id is None:
        return same_name_record
    record = cache.vms.get(entry.id)
    owner = record or deleted_vms.get(entry.id)
    if owner is not None and owner.tenant != entry.tenant:
        detail = f'id "{entry.id}" belongs to tenant "{owner.tenant}", not "{entry.tenant}"'
        raise Problem("conflict", detail)
    if owner is not None and same_name_record is not None and same_name_record is not record:
        current_id = same_name_record.id
        detail = f'VM "{entry.name}" has id "{current_id}", and id "{entry.id}" is another VM\'s'
        raise Problem("name_taken", detail)
    return record or same_name_record


def _resolve_state(entry: ObservedVMIn, known_record: VMRecord | None) -> VMState:
    state: VMState = entry.state or "running"
    if (
        entry.state is None
        and known_record is not None
        and known_record.state not in ("held", "unplaced")
    ):
        state = "running" if known_record.state == "shelved" and entry.host else known_record.state
    if (entry.host is None) != (state == "shelved"):
        raise InputError("host must be null if and only if state is shelved")
    return state


def _build_observation(
    entry: ObservedVMIn, known_record: VMRecord | None, body: ObservationsIn
) -> VMObservation:
    spec = entry.to_spec()
    if known_record is not None:
        provided_keys = {"groups" if key == "group" else key for key in entry.model_fields_set}
        omitted_keys = set(spec.__struct_fields__) - provided_keys
        spec = replace(spec, **{key: getattr(known_record.spec, key) for key in omitted_keys})
    validate_spec(spec)
    return VMObservation(
        entry.id or (known_record.id if known_record else generate_vm_id()),
        spec,
        _resolve_state(entry, known_record),
        entry.host,
        entry.effective_at,
        seen_at=body.seen_at or entry.effective_at,
    )


def _build_observations(transaction: FleetTransaction, body: ObservationsIn) -> list[VMObservation]:
    cache, observations = transaction.cache, []
    unknown_ids = [entry.id for entry in body.vms if entry.id and entry.id not in cache.vms]
    deleted_vms = read_last_entries(transaction.connection, unknown_ids)
    index_by_id: dict[str, int] = {}
    for index, entry in enumerate(body.vms):
        try:
            _reject_future_time("effective_at", entry.effective_at, transaction.now)
            known_record = _find_known_vm(cache, entry, deleted_vms)
            observations.append(observation := _build_observation(entry, known_record, body))
            for vm_id in (observation.id, (known_record or observation).id):
                if (first_index := index_by_id.setdefault(vm_id, index)) != index:
                    raise InputError(f'the VM with id "{vm_id}" is also vms[{first_index}]')
        except InputError as error:
            raise InputError(f"vms[{index}]: {error}") from None
        except Problem as problem:
            raise Problem(problem.code, f"vms[{index}]: {problem}") from None
    return observations


@router.post("/v1/observations")
def observe_vms(
    body: ObservationsIn, service: ServiceDependency, caller: Scheduler
) -> ObservationsOut:
    """Record the observed host and state of VMs, even if that violates a constraint.

    Returns the changed ids, the entries that were ignored as stale, and the current violations on
    the hosts and groups of the changed VMs.
    """
    if len({(entry.tenant, entry.name) for entry in body.vms}) < len(body.vms):
        raise InputError("vms has two entries with the same tenant and name")
    with service.store.open_transaction(caller.actor) as transaction:
        _reject_future_time("seen_at", body.seen_at, transaction.now)
        cache, entries = transaction.cache, body.vms
        observations = _build_observations(transaction, body)
        # Do not backdate a VM that supersedes another id: it was billed under that id until now.
        times_by_vm = {
            observation.id: effective_at
            for observation in observations
            if (effective_at := observation.effective_at or observation.seen_at)
            and cache.find_vm_by_name(observation.spec.tenant, observation.spec.name)
            in (None, cache.vms.get(observation.id))
        }
        result = record_observations(transaction, observations, transaction.now, "api")
        backdate_observations(transaction, times_by_vm)
        ignored = [
            IgnoredEntry(
                index=index, name=entries[index].name, tenant=entries[index].tenant, reason=reason
            )
            for index, reason in result.ignored.items()
        ]
        records = [cache.vms[vm_id] for vm_id in result.changed]
        return ObservationsOut(
            changed=result.changed,
            ignored=ignored,
            violations=find_related_violations(cache, records),
        )


@router.get("/v1/violations")
def list_violations(
    service: ServiceDependency, caller: Operator, page: Pagination, host: Name | None = None
) -> Page[Violation]:
    """List violations of hard constraints. Boundaries are not checked on unadopted hosts."""
    with service.store.open_view() as cache:
        found = find_violations(cache.cluster_state.occupancy)
    by_message = {
        observation.message: observation
        for observation in found
        if host in (None, observation.host)
    }
    return page.paginate_names(by_message, by_message.__getitem__)
