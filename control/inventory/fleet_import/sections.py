"""For each section of a fleet file: how an entry finds its record, compares to it and is saved."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from dataclasses import replace as replace_fields
from typing import Any, ClassVar

from corepair.control.errors import Problem
from corepair.control.inventory.fleet_import import history
from corepair.control.inventory.fleet_import.merge import LiveValues, Values, get_values
from corepair.control.inventory.hosts import declare_host
from corepair.control.scheduling.claims import generate_unique_key, generate_vm_id
from corepair.control.state.cache import RecordKind
from corepair.control.state.records import (
    HOSTLESS_STATES,
    EffectivePolicy,
    GroupRecord,
    HostRecord,
    PendingMove,
    TenantRecord,
    TierRecord,
    VMRecord,
    VMSpec,
    VMState,
    build_vm,
    replace,
)
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy
from corepair.control.tiers.impact import BoundaryImpact
from corepair.control.tiers.updates import save_tenant, save_tier
from corepair.placement.errors import InputError
from corepair.placement.model import VM, Group, Host, Tier
from corepair.placement.validation import validate_group, validate_host, validate_tier, validate_vm

SOURCE = "fleet"

_SPEC_FIELDS = [
    name for name in VMSpec.__struct_fields__ if name in VM.__slots__ and name != "name"
]


@dataclass(frozen=True, slots=True)
class TenantEntry:
    name: str
    tier: str | None


class Section(ABC):
    """An entry is a dataclass of the model, and a record is its counterpart in `FleetCache`."""

    kind: ClassVar[RecordKind]
    has_value_history: ClassVar[bool] = True
    """If False, an older file cannot be told from an edit by its values. So a record that was
    modified through the service gets no baseline from a file that only agrees with it."""

    def __init__(self, transaction: FleetTransaction) -> None:
        self.transaction, self.cache = transaction, transaction.cache
        self.impacts: list[BoundaryImpact] = []

    def find_record(self, entry: Any) -> Any:
        return self.cache.get_record(self.kind, entry.name)

    def get_baseline_key(self, entry: Any, record: Any) -> str:
        return str(entry.name)

    def get_history_key(self, record: Any) -> str:
        return str(record.name)

    def get_file_values(self, entry: Any) -> Values:
        return get_values(entry)

    def get_live_values(self, record: Any) -> LiveValues:
        values = get_values(self.get_stored_entry(record))
        return LiveValues(values, values)

    def matches_record(self, entry: Any, record: Any) -> bool:
        """A fast test that there is nothing to apply. False is always a safe result."""
        return bool(self.get_stored_entry(record) == entry)

    def is_as_imported(self, record: Any) -> bool:
        """A fast test that `record` has not changed since a file added it. False is always safe."""
        return False

    def find_deleted(self, entries: Sequence[Any]) -> Set[str]:
        """The names of those `entries` without a record that once had one."""
        return set()

    def find_unmodified(self, records: Sequence[Any]) -> Set[str]:
        """The history keys of those `records` that no operator changed through the service."""
        return set()

    def find_missing_references(self, entry: Any) -> list[str]:
        """The fields of `entry` that name a host or a group that this load skipped."""
        return []

    def merge_entry(self, entry: Any, record: Any, fields: Sequence[str]) -> Any:
        """The stored entry of `record`, with `fields` taken from `entry`."""
        values = {name: getattr(entry, name) for name in fields}
        return replace_fields(self.get_stored_entry(record), **values)

    @abstractmethod
    def get_stored_entry(self, record: Any) -> Any: ...

    def validate_entry(self, entry: Any) -> None:  # noqa: B027 (a tenant has one field)
        """Raises InputError if the fields of a merged entry contradict each other."""

    @abstractmethod
    def save_entry(self, entry: Any, record: Any, fields: Sequence[str]) -> Any:
        """Returns the saved record. `fields` are those of `entry` that come from the file."""


class TierSection(Section):
    kind = "tiers"

    def get_stored_entry(self, record: TierRecord) -> Tier:
        return record.tier

    def find_unmodified(self, records: Sequence[TierRecord]) -> Set[str]:
        return {record.name for record in records if record.version == 0}

    def validate_entry(self, entry: Tier) -> None:
        validate_tier(entry)

    def save_entry(self, entry: Tier, record: TierRecord | None, fields: Sequence[str]) -> Any:
        new = replace(record, tier=entry) if record else TierRecord(entry)
        try:
            self.impacts.append(save_tier(self.transaction, new))
        except InputError as error:
            raise InputError(f'{SOURCE}: tier "{entry.name}": {error}') from None
        return self.cache.tiers[entry.name]


class TenantSection(Section):
    kind = "tenants"

    def get_stored_entry(self, record: TenantRecord) -> TenantEntry:
        return TenantEntry(record.name, record.tier)

    def save_entry(
        self, entry: TenantEntry, record: TenantRecord | None, fields: Sequence[str]
    ) -> Any:
        new = replace(record or TenantRecord(entry.name), tier=entry.tier)
        self.impacts.append(save_tenant(self.transaction, new))
        return self.cache.tenants[entry.name]


class _AuditedSection(Section):
    """The audit log has every edit and deletion that an operator made outside a fleet file."""

    edit_actions: ClassVar[tuple[str, ...]]
    delete_action: ClassVar[str]

    def _find_audited(self, items: Sequence[Any], *actions: str) -> set[str]:
        names = [item.name for item in items]
        rows = history.read_audit_details(self.transaction.connection, names, *actions)
        return {name for name, _ in rows}

    def find_deleted(self, entries: Sequence[Any]) -> Set[str]:
        return self._find_audited(entries, self.delete_action)

    def find_unmodified(self, records: Sequence[Any]) -> Set[str]:
        return {record.name for record in records} - self._find_audited(records, *self.edit_actions)


class GroupSection(_AuditedSection):
    kind = "groups"
    has_value_history = False
    edit_actions, delete_action = ("group.save",), "group.delete"

    def get_stored_entry(self, record: GroupRecord) -> Group:
        return record.group

    def validate_entry(self, entry: Group) -> None:
        validate_group(entry)

    def save_entry(self, entry: Group, record: GroupRecord | None, fields: Sequence[str]) -> Any:
        new = replace(record, group=entry) if record else GroupRecord(entry, origin="file")
        return self.transaction.put_group(new)


class HostSection(_AuditedSection):
    kind = "hosts"
    edit_actions, delete_action = ("host.save", "host.maintenance"), "host.delete"

    def get_stored_entry(self, record: HostRecord) -> Host:
        return record.declared

    def get_live_values(self, record: HostRecord) -> LiveValues:
        # An export shows measured facts and maintenance, which must not become declared ones.
        return LiveValues(get_values(record.declared), get_values(record.host))

    def validate_entry(self, entry: Host) -> None:
        validate_host(entry)

    def save_entry(self, entry: Host, record: HostRecord | None, fields: Sequence[str]) -> Any:
        return declare_host(self.transaction, entry, "file")


class VMSection(Section):
    """An omitted `host`, `migrating_to`, `boundary` or `state` keeps the record's value."""

    kind = "vms"

    def __init__(
        self, transaction: FleetTransaction, with_boundary: Set[str], with_state: Set[str]
    ) -> None:
        """The sets hold the names of the VMs whose entries have these keys."""
        super().__init__(transaction)
        self._with_boundary, self._with_state = with_boundary, with_state

    def find_record(self, entry: VM) -> VMRecord | None:
        keyed = self.cache.vms_by_key.get(entry.name)
        if keyed is not None and keyed.tenant == entry.tenant:
            return keyed
        named = self.cache.find_vm_by_name(entry.tenant, entry.name)
        if named is None and keyed is not None and keyed.origin == "file":
            raise Problem(
                "name_taken",
                f'{SOURCE}: VM "{entry.name}" came from an earlier file with tenant '
                f'"{keyed.tenant}", not "{entry.tenant}"; rename it, or delete the earlier one',
            )
        return named

    def get_baseline_key(self, entry: VM, record: VMRecord | None) -> str:
        return f"{entry.tenant}\n{(record or entry).name}"  # No name holds a line break.

    def get_history_key(self, record: VMRecord) -> str:
        return record.id

    def get_file_values(self, entry: VM) -> Values:
        values = get_values(entry)
        if entry.name not in self._with_boundary:
            del values["boundary"]
        if entry.name not in self._with_state or entry.host is None:
            del values["state"]
        if entry.host is None:
            del values["host"]
        if entry.migrating_to is None:
            del values["migrating_to"]
        return values

    def get_stored_entry(self, record: VMRecord) -> VM:
        spec = record.spec
        requested = EffectivePolicy(
            "", spec.boundary or record.policy.boundary, spec.paired, spec.traits
        )
        target = record.hosts[1] if len(record.hosts) > 1 else None
        return build_vm(record.key, spec, requested, record.host, target, record.state)

    def get_live_values(self, record: VMRecord) -> LiveValues:
        stored = get_values(self.get_stored_entry(record))
        stored["boundary"] = record.spec.boundary
        if record.state == "shelved":
            return LiveValues(stored := stored | {"state": "shelved"}, stored)
        return LiveValues(stored, get_values(record.vm))

    def matches_record(self, entry: VM, record: VMRecord) -> bool:
        return record.state != "shelved" and (
            self.cache.get_vm(record.key) == entry or self.get_stored_entry(record) == entry
        )

    def find_deleted(self, entries: Sequence[VM]) -> Set[str]:
        tenants = sorted({entry.tenant for entry in entries})
        deleted = history.read_deleted_vms(self.transaction.connection, tenants)
        return {entry.name for entry in entries if (entry.tenant, entry.name) in deleted}

    def find_unmodified(self, records: Sequence[VMRecord]) -> Set[str]:
        return {record.id for record in records if self.is_as_imported(record)}

    def is_as_imported(self, record: VMRecord) -> bool:
        return record.origin == "file" and record.decided_at == record.created_at

    def find_missing_references(self, entry: VM) -> list[str]:
        fields = []
        if entry.host and entry.host not in self.cache.hosts:
            fields.append("host")
        if entry.migrating_to and entry.migrating_to not in self.cache.hosts:
            fields.append("migrating_to")
        if entry.groups and any(group not in self.cache.groups for group in entry.groups):
            fields.append("groups")
        return fields

    def validate_entry(self, entry: VM) -> None:
        validate_vm(entry)

    def save_entry(self, entry: VM, record: VMRecord | None, fields: Sequence[str]) -> Any:
        transaction = self.transaction
        spec_values = {name: getattr(entry, name) for name in _SPEC_FIELDS}
        if "boundary" not in fields:
            spec_values["boundary"] = record.spec.boundary if record else None
        spec = replace(record.spec, **spec_values) if record else VMSpec(entry.name, **spec_values)
        policy = resolve_policy(
            self.cache, spec, record.policy if record else None, is_explicit=True
        )
        move = PendingMove(entry.migrating_to, spec, policy) if entry.migrating_to else None
        if record is None:
            vm_id, now = generate_vm_id(), transaction.now
            key = generate_unique_key(self.cache, entry.name, vm_id)
            state: VMState = entry.state if entry.host else "unplaced"
            new = VMRecord(vm_id, key, spec, policy, state, "file", now, now, entry.host, move=move)
            return transaction.put_vm(new, "import")
        new = replace(record, spec=spec, policy=policy)
        if "migrating_to" in fields:
            new = replace(new, move=move)
        elif record.move is not None and record.move.spec == record.spec:
            # A migration carries the new size.
            new = replace(new, move=replace(record.move, spec=spec, policy=policy))
        if entry.host != record.host:
            new = replace(new, host=entry.host, move=move, placement_reason=None)
        if entry.host and ("state" in fields or record.state in HOSTLESS_STATES):
            new = replace(new, state=entry.state, expires_at=None, state_before_hold=None)
        if new == record:
            return record
        return transaction.put_vm(replace(new, decided_at=transaction.now), "import")

    def merge_entry(self, entry: VM, record: VMRecord, fields: Sequence[str]) -> VM:
        merged: VM = super().merge_entry(entry, record, fields)
        if "host" in fields and entry.migrating_to is None:
            return replace_fields(merged, migrating_to=None)
        return merged

    def count_kept_boundaries(self, entries: Sequence[VM], records: Sequence[Any]) -> int:
        """The VMs that have a stronger boundary than their entry and their tier give them."""
        count = 0
        for entry, old in zip(entries, records, strict=True):
            if old is not None and old.policy.boundary != entry.boundary:
                record = self.cache.vms[old.id]
                spec = record.spec
                if entry.name in self._with_boundary:
                    spec = replace(spec, boundary=entry.boundary)
                count += (
                    record.policy.boundary
                    != resolve_policy(self.cache, spec, is_explicit=True).boundary
                )
        return count
