"""A process's in-memory copy of the fleet, with its `ClusterState` for host selection."""

import dataclasses
from collections import Counter
from datetime import datetime
from typing import Any, Literal

from corepair.control.state.records import (
    GroupRecord,
    HostRecord,
    TenantRecord,
    TierRecord,
    VMRecord,
    remove_isolation,
)
from corepair.placement.constraints import AgentAvailability
from corepair.placement.model import BUILT_IN_TIERS, VM, Fleet, Host
from corepair.solver.state import ClusterState

RecordKind = Literal["tiers", "tenants", "groups", "hosts", "vms"]


class FleetCache:
    """Read it only in `FleetStore.open_view` or `open_transaction`; only the latter may write.

    Records, and the fleets built here, are immutable and remain valid after the context exits.
    """

    def __init__(self, default_tier: str, requires_measurement: bool = False) -> None:
        self.default_tier = default_tier
        self.requires_measurement = requires_measurement
        """Whether promised VMs require a host that an agent has measured. True with a cloud."""
        self.revision = -1
        self.stamp = 0
        self.paused: str | None = None
        """The reason why placements are paused, or None."""
        self.tiers = {name: TierRecord(tier) for name, tier in BUILT_IN_TIERS.items()}
        self.tenants: dict[str, TenantRecord] = {}
        self.groups: dict[str, GroupRecord] = {}
        self.hosts: dict[str, HostRecord] = {}
        self.vms: dict[str, VMRecord] = {}
        """By id."""
        self.vms_by_key: dict[str, VMRecord] = {}
        """By `VMRecord.key`."""
        self.vms_by_tenant: dict[str, dict[str, VMRecord]] = {}
        """By tenant, then by name."""
        self.suffixed_vms: dict[str, dict[str, VMRecord]] = {}
        """The VMs whose key differs from their name: by name, then by id."""
        self.vms_by_host: dict[str, dict[str, VMRecord]] = {}
        """By host, then by id. A moving VM is under both of its hosts."""
        self.deadlines: dict[str, datetime] = {}
        self.vm_state_counts: Counter[str] = Counter()
        self.isolation_counts: Counter[str | None] = Counter()
        self.host_revisions: dict[str, int] = {}
        """For each host, a revision after which neither the host nor its VMs have changed.

        It may be later than the last change, and differ between replicas. Readable without a lock.
        """
        self.unobserved_hosts: set[str] = set()
        """The hosts whose agent timed out."""
        self.unadopted_hosts: set[str] = set()
        self.agent_availability = AgentAvailability(self.unobserved_hosts, self.unadopted_hosts)
        self._hosts: dict[str, Host] = {}
        self._vms: dict[str, VM] = {}
        self._cluster_state: ClusterState | None = None

    def get_tenant_tier(self, tenant: str) -> TierRecord:
        record = self.tenants.get(tenant)
        return self.tiers[(record.tier if record else None) or self.default_tier]

    def find_vm_by_name(self, tenant: str, name: str) -> VMRecord | None:
        return self.vms_by_tenant.get(tenant, {}).get(name)

    def get_host(self, name: str) -> Host:
        return self._hosts[name]

    def get_vm(self, key: str) -> VM:
        """The cached `VMRecord.vm`. Raises KeyError for a shelved VM."""
        return self._vms[key]

    def lacks_measurement(self, record: HostRecord) -> bool:
        return self.requires_measurement and record.measured is None

    def build_fleet(self) -> Fleet:
        """All hosts, and all VMs except shelved ones, named by their keys."""
        return Fleet(
            hosts=dict(self._hosts),
            vms=dict(self._vms),
            groups={name: record.group for name, record in self.groups.items()},
            tiers={n: r.tier for n, r in self.tiers.items() if r.tier != BUILT_IN_TIERS.get(n)},
            tenants={name: record.tier for name, record in self.tenants.items() if record.tier},
        )

    def build_controlled_fleet(self) -> Fleet:
        """The input of planners: adopted hosts and their VMs. Held and moving VMs are immovable."""
        hosts = {name: host for name, host in self._hosts.items() if self.hosts[name].adopted}
        vms = {}
        for key, vm in self._vms.items():
            record = self.vms_by_key[key]
            if record.move is None and record.state != "held":
                if vm.host is None or vm.host in hosts:
                    vms[key] = vm
            elif adopted_hosts := [host for host in record.hosts if host in hosts]:
                target = adopted_hosts[1] if len(adopted_hosts) > 1 else None
                vms[key] = dataclasses.replace(
                    vm, host=adopted_hosts[0], migrating_to=target, movable=False
                )
        return dataclasses.replace(self.build_fleet(), hosts=hosts, vms=vms)

    @property
    def cluster_state(self) -> ClusterState:
        """Hosts carry the flags `not_adopted` and `unobserved`. VMs are named by key."""
        if self._cluster_state is None:
            regular_vms = {}
            other_records = []
            for key, vm in self._vms.items():
                if vm.host and vm.migrating_to is None and self.hosts[vm.host].adopted:
                    regular_vms[key] = vm
                elif vm.host:
                    other_records.append(self.vms_by_key[key])
            groups = {name: record.group for name, record in self.groups.items()}
            state = ClusterState(Fleet(hosts=dict(self._hosts), vms=regular_vms, groups=groups))
            for record in other_records:
                for name in record.hosts:
                    state.assign_vm(self._get_footprint(record, name), name)
            for name in self.hosts:
                self._set_host_flags(state, name)
            self._cluster_state = state
        return self._cluster_state

    def invalidate_cluster_state(self) -> None:
        """Call before a bulk change: a lazy rebuild costs less than many incremental updates."""
        self._cluster_state = None

    def _get_footprint(self, record: VMRecord, host: str) -> VM:
        vm = self._vms[record.key] if record.move is None else record.get_vm_on_host(host)
        return vm if self.hosts[host].adopted else remove_isolation(vm)

    def get_record(self, kind: RecordKind, key: str) -> Any:
        return getattr(self, kind).get(key)

    def put_record(self, kind: RecordKind, key: str, record: Any, revision: int) -> None:
        """Set a record, or remove it if `record` is None. A VM's hosts and groups must exist."""
        if kind == "vms":
            self._put_vm(key, record, revision)
        elif kind == "hosts":
            self._put_host(key, record, revision)
        elif record is None:
            getattr(self, kind).pop(key, None)
        else:
            getattr(self, kind)[key] = record
            if kind == "groups" and self._cluster_state is not None:
                self._cluster_state.put_group(record.group)

    def _put_host(self, name: str, record: HostRecord | None, revision: int) -> None:
        self.unobserved_hosts.discard(name)
        self.unadopted_hosts.discard(name)
        if record is None:
            if self.hosts.pop(name, None) is not None:
                del self._hosts[name], self.vms_by_host[name], self.host_revisions[name]
                if self._cluster_state is not None:
                    self._cluster_state.remove_host(name)
            return
        if record.agent == "silent":
            self.unobserved_hosts.add(name)
        if not record.adopted:
            self.unadopted_hosts.add(name)
        host = record.host
        # A host that is not adopted is refused with the cause `not_adopted` instead.
        if record.adopted and self.lacks_measurement(record):
            host = dataclasses.replace(host, awaits_measurement=True)
        self.hosts[name], self._hosts[name], self.host_revisions[name] = record, host, revision
        residents = self.vms_by_host.setdefault(name, {}).values()
        if self._cluster_state is not None:
            self._cluster_state.put_host(
                self._hosts[name], [self._get_footprint(r, name) for r in residents]
            )
            self._set_host_flags(self._cluster_state, name)

    def _set_host_flags(self, state: ClusterState, name: str) -> None:
        state.set_flag("not_adopted", name, name in self.unadopted_hosts)
        state.set_flag("unobserved", name, name in self.unobserved_hosts)

    def _put_vm(self, vm_id: str, record: VMRecord | None, revision: int) -> None:
        state = self._cluster_state
        if (old := self.vms.pop(vm_id, None)) is not None:
            for host in old.hosts:
                if state is not None:
                    state.unassign_vm(state.occupancy.residents[host][old.key], host)
                del self.vms_by_host[host][vm_id]
                self.host_revisions[host] = revision
            del self.vms_by_key[old.key]
            _delete_nested_entry(self.vms_by_tenant, old.tenant, old.name)
            if old.key != old.name:
                _delete_nested_entry(self.suffixed_vms, old.name, vm_id)
            self._vms.pop(old.key, None)
            self.deadlines.pop(vm_id, None)
            self.vm_state_counts[old.state] -= 1
            self.isolation_counts[old.isolation] -= 1
        if record is None:
            return
        self.vms[vm_id] = self.vms_by_key[record.key] = record
        self.vms_by_tenant.setdefault(record.spec.tenant, {})[record.spec.name] = record
        if record.key != record.spec.name:
            self.suffixed_vms.setdefault(record.name, {})[vm_id] = record
        self.vm_state_counts[record.state] += 1
        self.isolation_counts[record.isolation] += 1
        if record.state != "shelved":
            self._vms[record.key] = record.vm
        if (deadline := record.deadline) is not None:
            self.deadlines[vm_id] = deadline
        for host in record.hosts:
            self.vms_by_host[host][vm_id] = record
            self.host_revisions[host] = revision
            if state is not None:
                state.assign_vm(self._get_footprint(record, host), host)

    def roll_back_host_revisions(self) -> None:
        """After a rollback, so that no host refers to a revision that was never committed."""
        for host, revision in self.host_revisions.items():
            if revision > self.revision:
                self.host_revisions[host] = self.revision


def _delete_nested_entry(
    records: dict[str, dict[str, VMRecord]], outer_key: str, inner_key: str
) -> None:
    del records[outer_key][inner_key]
    if not records[outer_key]:
        del records[outer_key]
