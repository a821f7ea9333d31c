"""Forecasts when a growing fleet fills, and how many hosts of each model it then needs."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from itertools import accumulate, islice
from typing import NamedTuple

from corepair.placement.cpu_cost import get_shared_domain
from corepair.placement.equivalence import get_vm_key
from corepair.placement.errors import InputError
from corepair.placement.model import VM, Fleet, Host, replace_vm
from corepair.placement.plan import FailoverResult
from corepair.placement.rejections import RejectionSummary
from corepair.solver.analysis.placement import (
    MAX_ADDED_VMS,
    admit_until_full,
    admit_vms,
    filter_servable_vms,
    generate_similar_vms,
    get_host_shape,
    get_in_service_hosts,
    pack_with_copies,
)
from corepair.solver.failover.simulator import check_n_plus_one
from corepair.solver.state import ClusterState


@dataclass(frozen=True, slots=True)
class HostModel:
    host: Host
    price: Decimal | None


@dataclass(frozen=True, slots=True)
class Purchase:
    model: HostModel
    host_count: int
    smt_off_count: int
    """The part of `host_count` that needs SMT off to enforce its VMs' boundary."""
    unplaced_count: int
    """VMs that no number of these hosts would accept."""

    @property
    def cost(self) -> Decimal | None:
        return None if self.model.price is None else self.model.price * self.host_count


class Demand(NamedTuple):
    vm_count: int
    vcpus: int


@dataclass(frozen=True, slots=True)
class GrowthForecast:
    demand: list[Demand]
    """Indexed by month. Month 0 is now."""
    vcpus_when_full: int
    full_in_month: int | None
    """None if the fleet does not fill within the forecast."""
    n_plus_one_lost_in_month: int | None
    """The first month in which the fleet is full, or some host's VMs could not all restart."""
    n_plus_one_unknown_from_month: int | None
    """An earlier month from which N+1 is neither proven nor disproven."""
    rejected_vm: VM | None
    rejection: RejectionSummary | None
    purchases: list[Purchase]
    """For the last month, sorted by `unplaced_count` and then by `cost`."""

    @property
    def cheapest_purchase(self) -> Purchase | None:
        """None unless hosts are needed, and a model with a price accepts every VM."""
        best = self.purchases[0]
        return (
            best if best.host_count and not best.unplaced_count and best.cost is not None else None
        )


def find_most_common_model(fleet: Fleet) -> HostModel:
    shapes = {
        name: get_host_shape(host) for name, host in get_in_service_hosts(fleet.hosts).items()
    }
    if not shapes:
        raise InputError("the fleet has no host that is not down")
    shape = Counter(shapes.values()).most_common(1)[0][0]
    name = next(name for name in shapes if shapes[name] == shape)
    return HostModel(replace(shape, name=f"like {name}", zone=None), None)


def forecast_growth(
    fleet: Fleet,
    months: int,
    percent: float,
    vms_per_month: int,
    models: Sequence[HostModel],
    time_limit: float,
) -> GrowthForecast:
    """New VMs are copies of the fleet's VMs, and no VM moves. `percent` compounds monthly."""
    current_vms = list(fleet.vms.values())
    active_hosts = (replace(host, state="active") for host in fleet.hosts.values())
    templates = filter_servable_vms(current_vms, active_hosts)
    if not templates:
        raise InputError("growth copies the fleet's VMs, and it has none that its hosts can serve")
    added_counts = _count_added_vms(len(current_vms), months, percent, vms_per_month)
    new_vms = list(islice(generate_similar_vms(templates), added_counts[-1]))
    current_vcpus = sum(vm.vcpus for vm in current_vms)
    total_vcpus = list(accumulate((vm.vcpus for vm in new_vms), initial=current_vcpus))

    state = ClusterState(fleet)
    admission = admit_until_full(state, templates)
    pending_vms = [vm for vm in current_vms if vm.host is None]
    admitted_count = len(admission.added)
    full_months = (month for month, count in enumerate(added_counts) if count > admitted_count)
    full_in_month = 0 if pending_vms else next(full_months, None)
    placed_vms = [replace_vm(vm, host=host) for vm, host in admission.added[: added_counts[-1]]]

    @cache
    def check_month(month: int) -> FailoverResult:
        if full_in_month is not None and month >= full_in_month:
            return "fails"
        vms = {**fleet.vms, **{vm.name: vm for vm in placed_vms[: added_counts[month]]}}
        return check_n_plus_one(replace(fleet, vms=vms))

    all_months = range(months + 1)
    lost_in = bisect_left(all_months, True, key=lambda month: check_month(month) == "fails")
    unknown_from = bisect_left(all_months, True, key=lambda month: check_month(month) != "survives")
    rejected_vms = _filter_rejected_vms(state, new_vms[admitted_count:])
    overflow = {vm.name: vm for vm in (*pending_vms, *rejected_vms)}
    purchases = [_plan_purchase(fleet, overflow, model, time_limit) for model in models]
    purchases.sort(
        key=lambda order: (order.unplaced_count, order.cost is None, order.cost, order.host_count)
    )
    return GrowthForecast(
        demand=[Demand(len(current_vms) + count, total_vcpus[count]) for count in added_counts],
        vcpus_when_full=sum(vm.vcpus for vm in current_vms if vm.host) + admission.vcpus,
        full_in_month=full_in_month,
        n_plus_one_lost_in_month=lost_in if lost_in <= months else None,
        n_plus_one_unknown_from_month=unknown_from if unknown_from < lost_in else None,
        rejected_vm=admission.rejected_vm,
        rejection=admission.rejection,
        purchases=purchases,
    )


def _count_added_vms(vm_count: int, months: int, percent: float, vms_per_month: int) -> list[int]:
    """Return the cumulative number of new VMs for each month from 0."""
    totals = [float(vm_count)]
    for month in range(1, months + 1):
        totals.append(totals[-1] * (1 + percent / 100) + vms_per_month)
        if totals[-1] - vm_count > MAX_ADDED_VMS:
            raise InputError(
                f"that growth exceeds the limit of {MAX_ADDED_VMS:,} new VMs in month {month}; "
                "forecast fewer months"
            )
    return [math.floor(total + 1e-6) - vm_count for total in totals]


def _filter_rejected_vms(state: ClusterState, vms: Sequence[VM]) -> Iterator[VM]:
    """Admit the `vms` that still fit after the first rejection, and yield the others."""
    rejected_keys = set()
    for vm in vms:
        key = get_vm_key(vm), get_shared_domain(vm)
        if key in rejected_keys or not admit_vms(state, [vm]).added:
            rejected_keys.add(key)
            yield vm


def _plan_purchase(
    fleet: Fleet, vms: dict[str, VM], model: HostModel, time_limit: float
) -> Purchase:
    if model.host.zone is None:  # The model can be bought for any zone.
        vms = {name: replace_vm(vm, zone=None) if vm.zone else vm for name, vm in vms.items()}
    smt_on = pack_with_copies(Fleet(vms=vms, groups=fleet.groups), [model.host], time_limit)
    remainder = Fleet(vms={name: vms[name] for name in smt_on.unplaced}, groups=fleet.groups)
    smt_off = pack_with_copies(remainder, [replace(model.host, boundary="process")], time_limit)
    host_count = smt_on.hosts_used + smt_off.hosts_used
    return Purchase(model, host_count, smt_off.hosts_used, len(smt_off.unplaced))
