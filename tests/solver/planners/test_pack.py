import random
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.placement.checker import InvalidSolutionError, check_fleet
from corepair.placement.constraints import GroupPolicy
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet, Group
from corepair.placement.occupancy import Occupancy
from corepair.placement.rejections import HostRejection
from corepair.placement.resources import Inventory
from corepair.solver import filters
from corepair.solver.planners.pack import stages
from corepair.solver.planners.pack.planner import pack_fleet
from corepair.solver.sample_fleet import STANDARD_HOST, generate_fleet, generate_heterogeneous_hosts
from corepair.solver.strategy import STRATEGIES
from support.brute_force import (
    count_soft_group_misses,
    count_vcpus,
    enumerate_legal_packings,
    generate_small_fleet,
)
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm
from support.prerequisites import get_shared_path


def make_hosts(count, **options):
    return [make_host(f"h{n}", **options) for n in range(count)]


def make_vms(count, name="v", **options):
    return [make_vm(f"{name}{n}", **options) for n in range(count)]


def count_vms_per_host(packing):
    return sorted(Counter(packing.placements.values()).values())


def pack_and_verify(fleet, strategy="balanced", **options):
    """Pack, and assert the invariants of every result."""
    packing = pack_fleet(fleet, strategy, **options)
    packed_fleet = fleet.with_placements(packing.placements)
    occupancy = Occupancy(packed_fleet)
    batch_names = {name for name, vm in fleet.vms.items() if vm.host is None}
    assert sorted([*packing.placements, *packing.unplaced]) == sorted(batch_names)
    assert sorted((v.message, v.excess) for v in check_fleet(packed_fleet)) == sorted(
        (v.message, v.excess) for v in check_fleet(fleet)
    )
    for name in list(packing.unplaced)[:40]:
        assert packing.unplaced[name] == occupancy.summarize_rejections(fleet.vms[name])
        assert packing.unplaced[name].host_count == len(fleet.hosts)
    assert packing.hosts_bound <= packing.hosts_used == occupancy.hosts_used
    assert packing.stranded_threads == occupancy.stranded_threads
    assert (packing.status == "optimal") == (packing.gap == 0)
    return packing


@pytest.mark.parametrize("seed", range(75))
def test_small_fleets_match_brute_force(seed):
    fleet = generate_small_fleet(seed)
    if seed >= 60:
        fleet = add_random_resources(fleet, seed)
    outcomes = [
        (-count_vcpus(fleet, placements), count_soft_group_misses(occupancy), occupancy.hosts_used)
        for placements, occupancy in enumerate_legal_packings(fleet)
    ]
    best = min(outcomes)
    for strategy in "pack", ("balanced", "spread")[seed % 2]:
        packing = pack_and_verify(fleet, strategy)
        actual = (
            -count_vcpus(fleet, packing.placements),
            packing.soft_group_misses,
            packing.hosts_used,
        )
        assert actual == best if strategy == "pack" else actual[:2] == best[:2]
        assert packing.hosts_bound <= min(used for vcpus, _, used in outcomes if vcpus == best[0])
        assert packing.status == "optimal"


@pytest.mark.parametrize("seed", range(20))
def test_pack_minimizes_stranded_threads_at_the_minimum_host_count(seed):
    rng = random.Random(seed)
    width = rng.choice([2, 4])
    batch = [
        make_vm(
            f"v{n}", rng.choice([1, 2, 3]), "tenant", rng.choice("ab"), rng.choice([1, 2, 3]) * 1024
        )
        for n in range(6)
    ]
    fleet = make_fleet(
        *make_hosts(3, cores=8 // width, threads_per_core=width, memory_mb=6144), *batch
    )
    packing = pack_and_verify(fleet, "pack")
    assert (packing.hosts_used, packing.stranded_threads) == min(
        (occupancy.hosts_used, occupancy.stranded_threads)
        for placements, occupancy in enumerate_legal_packings(fleet)
        if len(placements) == len(batch)
    )


@pytest.mark.parametrize("seed", range(1, 5))
def test_random_fleets_get_valid_and_complete_results(seed):
    fleet = generate_random_fleet(seed, hosts=45, vms=130, placed=0.2, legal=seed < 3)
    assert pack_and_verify(fleet, STRATEGIES[seed % 3]).placements


@pytest.mark.parametrize(("name", "max_hosts"), [("unplaced-5k", 118), ("huawei-groups", 704)])
def test_real_fleets_stay_within_their_host_limits(name, max_hosts):
    packing = pack_and_verify(read_fleet(get_shared_path(f"data/fleets/{name}.json")), "pack")
    assert not packing.unplaced and packing.hosts_used <= max_hosts


def test_many_vm_sizes_on_heterogeneous_hosts_have_a_small_gap():
    rng = random.Random(1)
    flavors = {(n, n * rng.randint(1000, 6000)): 1 for n in rng.choices([2, 4, 8, 16], k=300)}
    host_models = [replace(STANDARD_HOST, memory_mb=98_304), replace(STANDARD_HOST, cores=20)]
    packing = pack_and_verify(generate_fleet(600, 1500, 1, flavors, host_models), "pack")
    assert not packing.unplaced and packing.gap < 0.03


def test_many_host_classes_have_a_small_gap():
    packing = pack_and_verify(
        generate_fleet(300, 3000, 1, shapes=generate_heterogeneous_hosts(300, 1)), "pack"
    )
    assert not packing.unplaced and packing.hosts_used <= packing.hosts_bound + 3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_relocation_among_used_hosts_reduces_stranded_threads(strategy):
    fleet = generate_fleet(60, 600, 2, shapes=generate_heterogeneous_hosts(60, 2))
    fleet = replace(
        fleet,
        hosts={
            name: replace(host, boundary="vm", smt_leaks=False, cpu_ratio=Decimal(1))
            for name, host in fleet.hosts.items()
        },
    )
    placements = pack_and_verify(fleet, strategy).placements
    occupancy = Occupancy(fleet.with_placements(placements))
    for name, source in placements.items():
        vm, stranded_threads = fleet.vms[name], occupancy.stranded_threads
        occupancy.remove_vm(vm, source)
        for target in set(placements.values()):
            if occupancy.get_rejection_cause(vm, target) is None:
                occupancy.add_vm(vm, target)
                assert occupancy.stranded_threads >= stranded_threads
                occupancy.remove_vm(vm, target)
        occupancy.add_vm(vm, source)


def test_insufficient_capacity_maximizes_vcpus_and_explains_rejections():
    small = make_vms(2000, "small", vcpus=2, memory_mb=1024)
    fleet = make_fleet(*make_hosts(100), *make_vms(2000, "large", vcpus=4, memory_mb=65536), *small)
    packing = pack_and_verify(fleet)
    assert (count_vcpus(fleet, packing.placements), packing.status) == (800, "optimal")
    assert str(packing.unplaced["large0"]) == "0 of 100 hosts fit: 100 lack cores"


@pytest.mark.parametrize("scale", [1, 50])
class TestStrategies:
    """CP-SAT determines the result at scale 1, and the heuristics at scale 50."""

    def test_pack_overcommits_to_minimize_hosts(self, scale):
        fleet = make_fleet(*make_hosts(4 * scale, cpu_ratio="2"), *make_vms(8 * scale, vcpus=2))
        assert count_vms_per_host(pack_and_verify(fleet, "pack")) == [8] * scale

    def test_spread_levels_the_load(self, scale):
        packing = pack_and_verify(
            make_fleet(*make_hosts(4 * scale), *make_vms(8 * scale, vcpus=2)), "spread"
        )
        assert (count_vms_per_host(packing), packing.status) == ([2] * 4 * scale, "optimal")

    def test_spread_assigns_in_proportion_to_capacity(self, scale):
        large = [make_host(f"large{n}", 12) for n in range(scale)]
        fleet = make_fleet(*make_hosts(scale), *large, *make_vms(8 * scale, vcpus=2))
        assert count_vms_per_host(pack_and_verify(fleet, "spread")) == [2] * scale + [6] * scale

    def test_balanced_packs_up_to_the_physical_cores(self, scale):
        packing = pack_and_verify(
            make_fleet(*make_hosts(4 * scale, cpu_ratio="2"), *make_vms(8 * scale, vcpus=2))
        )
        assert (count_vms_per_host(packing), packing.status) == ([4] * 2 * scale, "optimal")

    def test_balanced_spreads_overcommit(self, scale):
        packing = pack_and_verify(
            make_fleet(*make_hosts(4 * scale, cpu_ratio="4"), *make_vms(20 * scale, vcpus=2))
        )
        assert (count_vms_per_host(packing), packing.value) == ([5] * 4 * scale, 1.25)

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_odd_vms_of_a_tenant_share_cores(self, scale, strategy):
        odd = [make_vm(f"v{n}", 1, "tenant", f"t{n % (3 * scale)}") for n in range(6 * scale)]
        assert (
            pack_and_verify(make_fleet(*make_hosts(6 * scale), *odd), strategy).stranded_threads
            == 0
        )

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_new_vm_fills_the_stranded_thread_of_its_tenant(self, scale, strategy):
        count = 2 * scale
        old = [make_vm(f"old{n}", 1, "tenant", f"t{n}", host=f"h{n}") for n in range(count)]
        new = [make_vm(f"new{n}", 1, "tenant", f"t{n}") for n in range(count)]
        packing = pack_and_verify(make_fleet(*make_hosts(2 * count), *old, *new), strategy)
        assert packing.placements == {f"new{n}": f"h{n}" for n in range(count)}

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_scarce_hosts_stay_empty_when_no_vm_needs_them(self, scale, strategy):
        scarce = [make_host(f"scarce{n}", smt_leaks=False) for n in range(2 * scale)]
        fleet = make_fleet(*scarce, *make_hosts(2 * scale), *make_vms(4 * scale, vcpus=2))
        chosen = pack_and_verify(fleet, strategy).placements.values()
        assert [name[0] for name in chosen] == ["h"] * 4 * scale

    def test_soft_group_outranks_the_host_count(self, scale):
        group = Group("web", "anti-affinity", soft=True)
        fleet = make_fleet(*make_hosts(3 * scale), group, *make_vms(6 * scale, groups=["web"]))
        packing = pack_and_verify(fleet, "pack")
        assert (packing.hosts_used, packing.soft_group_misses) == (3 * scale, 3 * scale)
        assert (count_vms_per_host(packing), packing.status) == ([2] * 3 * scale, "optimal")

    def test_soft_group_is_violated_before_a_vm_is_rejected(self, scale):
        group = Group("web", "anti-affinity", soft=True)
        web, whole = (
            make_vms(4 * scale, vcpus=2, groups=["web"]),
            make_vms(3 * scale, "whole", vcpus=8),
        )
        assert not pack_and_verify(make_fleet(*make_hosts(4 * scale), group, *web, *whole)).unplaced

    @pytest.mark.parametrize("scope", ["host", "rack"])
    def test_affinity_group_gets_a_scope_that_fits_all_members(self, scale, scope):
        small = [make_host(f"small{n}", 3, rack=f"s{n}") for n in range(scale)]
        large = [make_host(f"large{n}", 5, rack=f"l{n}") for n in range(scale)]
        groups = [Group(f"g{n}", "affinity", scope) for n in range(scale)]
        members = [make_vm(f"v{n}", 2, groups=[f"g{n % scale}"]) for n in range(5 * scale)]
        assert not pack_and_verify(make_fleet(*small, *large, *groups, *members)).unplaced


def add_resource(entities, resource_class, amount):
    return [replace(entity, resources=((resource_class, amount),)) for entity in entities]


def test_binding_counted_class_determines_the_host_choice_and_the_bound():
    small_disks = add_resource(make_hosts(100, cores=16), "DISK_GB", Inventory(100))
    large_disks = [make_host(f"large{n}", 8) for n in range(50)]
    large_disks = add_resource(large_disks, "DISK_GB", Inventory(400))
    vms = add_resource(make_vms(160, vcpus=2), "DISK_GB", 100)
    fleet = make_fleet(*small_disks, *large_disks, *vms)
    packing = pack_and_verify(fleet, "pack", improvement_time_limit=0)
    assert (packing.unplaced, packing.hosts_used, packing.hosts_bound) == ({}, 40, 40)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_hosts_with_a_counted_class_go_to_the_vms_that_request_it(strategy):
    gpu_hosts = add_resource([make_host(f"gpu{n}") for n in range(50)], "VGPU", Inventory(2))
    gpu_vms = add_resource(make_vms(110, "gpu", vcpus=4), "VGPU", 1)
    fleet = make_fleet(*gpu_hosts, *make_hosts(60), *make_vms(50, vcpus=8), *gpu_vms)
    packing = pack_and_verify(fleet, strategy, improvement_time_limit=0)
    assert [name[:3] for name in packing.unplaced] == ["gpu"] * 10
    assert {summary.causes["VGPU"] for summary in packing.unplaced.values()} == {60}


def test_constraint_that_the_heuristics_do_not_model_is_honoured(monkeypatch):
    get_group_rejection = GroupPolicy.get_rejection

    def get_rejection(policy, vm, host):
        return HostRejection("zone") if host == "h0" else get_group_rejection(policy, vm, host)

    def filter_first_host(state, vm):
        yield "zone", state.build_mask(["h0"])

    monkeypatch.setattr(GroupPolicy, "get_rejection", get_rejection)
    monkeypatch.setattr(filters, "POLICY_FILTERS", (*filters.POLICY_FILTERS, filter_first_host))
    fleet = make_fleet(*make_hosts(5), *make_vms(8, vcpus=2))
    packing = pack_and_verify(fleet, "pack", improvement_time_limit=0)
    assert not packing.unplaced and "h0" not in packing.placements.values()


def test_balanced_equals_pack_without_overcommit():
    fleet = generate_fleet(40, 500)
    assert (
        pack_and_verify(fleet, "balanced").placements == pack_and_verify(fleet, "pack").placements
    )


def test_balanced_uses_every_host_of_a_nearly_full_fleet():
    host = replace(STANDARD_HOST, cpu_ratio=Decimal(2), memory_mb=294_912)
    min_hosts = pack_fleet(generate_fleet(60, 2000, 1, shapes=[host]), "pack").hosts_used
    packing = pack_and_verify(generate_fleet(min_hosts + 1, 2000, 1, shapes=[host]))
    assert (packing.unplaced, packing.hosts_used) == ({}, min_hosts + 1)


@pytest.mark.parametrize("empty_host_count", [0, 1000])
def test_new_members_of_an_evenly_split_group_join_one_scope(empty_host_count):
    old = [make_vm(name, host=name, groups="g") for name in "ab"]
    parts = (
        make_host("a"),
        make_host("b"),
        *make_hosts(empty_host_count),
        Group("g", "affinity"),
        *old,
    )
    assert count_vms_per_host(pack_and_verify(make_fleet(*parts, *make_vms(5, groups="g")))) == [3]


def test_overfull_host_rejects_a_vm_for_its_stranded_thread():
    old = [make_vm(f"old{n}", 1, "tenant", f"t{n}", host="h") for n in range(3)]
    packing = pack_and_verify(
        make_fleet(make_host(cores=2), *old, make_vm("new", 1, "tenant", "t0"))
    )
    assert list(packing.unplaced) == ["new"]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "fleet",
    [
        Fleet(),
        make_fleet(make_host()),
        make_fleet(make_vm()),
        make_fleet(make_host(cores=0, memory_mb=0), make_vm()),
        make_fleet(make_host(state="down"), make_vm()),
        make_fleet(
            make_host(cores=2, dedicated_cores=2, cpu_ratio="2"),
            make_vm(),
            make_vm("d", dedicated=True),
        ),
        make_fleet(
            make_host(cores=16384, memory_mb=2**30, cpu_ratio="1000", memory_ratio="1000"),
            make_vm(),
        ),
    ],
)
def test_degenerate_fleets_are_solved_optimally(fleet, strategy):
    assert pack_and_verify(fleet, strategy).status == "optimal"


def test_stop_after_the_first_packing_keeps_it_with_a_valid_bound():
    fleet, messages = read_fleet(get_shared_path("data/fleets/huawei-groups.json")), []
    packing = pack_and_verify(
        fleet, "pack", progress=messages.append, should_stop=lambda: len(messages) > 1
    )
    assert (packing.status, packing.unplaced) == ("stopped", {})
    assert messages[1].startswith("4,998 of 4,998 VMs on")


def test_zero_improvement_time_limit_stops_after_the_first_packing():
    fleet, messages = make_fleet(*make_hosts(50, cores=10), *make_vms(55, vcpus=12)), []
    packing = pack_and_verify(fleet, "pack", progress=messages.append, improvement_time_limit=0)
    assert (packing.status, len(packing.placements)) == ("time_limit", 50)
    assert [text.split(": ")[1] for text in messages] == ["finding a first packing", "checking"]


def test_expired_time_limit_still_returns_a_first_packing():
    fleet = make_fleet(
        *make_hosts(30, cores=10), *make_vms(25, vcpus=12), *make_vms(20, "w", vcpus=10)
    )
    packing = pack_and_verify(fleet, "pack", time_limit=1e-6)
    assert packing.status == "time_limit" and packing.placements


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_expired_greedy_budget_falls_back_to_next_fit(strategy, monkeypatch):
    monkeypatch.setattr("corepair.solver.planners.pack.planner._MIN_GREEDY_SECONDS", 0)
    monkeypatch.setattr("corepair.solver.planners.pack.planner._MIN_CONSTRUCTION_SECONDS", 60)
    monkeypatch.setattr(
        "corepair.solver.planners.pack.planner.place_or_reject_remaining_vms", lambda *_: {}
    )
    packing = pack_fleet(generate_fleet(200, 2000), strategy, time_limit=1e-6)
    assert (packing.status, len(packing.placements)) == ("time_limit", 2000)
    assert strategy == "spread" or packing.hosts_used < 1.15 * packing.hosts_bound


def test_stopped_search_marks_vms_as_not_evaluated(monkeypatch):
    monkeypatch.setattr("corepair.solver.planners.pack.planner._STOP_GRACE_SECONDS", -1e9)
    packing = pack_fleet(make_fleet(make_host(), make_vm()), should_stop=lambda: True)
    assert packing.status == "stopped"
    assert "stopped before it came to this VM" in str(packing.unplaced["v"])


def test_invalid_packing_raises_instead_of_returning(monkeypatch):
    monkeypatch.setattr(
        stages, "plan_greedy_fill", lambda problem, budget: {0: {0: int(problem.counts[0])}}
    )
    with pytest.raises(InvalidSolutionError):
        pack_fleet(make_fleet(*make_hosts(2), *make_vms(2, vcpus=8)), "pack")


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf")])
def test_invalid_time_limit_raises_input_error(limit):
    with pytest.raises(InputError, match="time limit"):
        pack_fleet(Fleet(), time_limit=limit)
