import random
from dataclasses import replace

import pytest

from corepair.placement.model import Group
from corepair.solver.filters import summarize_rejections
from corepair.solver.host_selector import explain_placement, rank_hosts
from corepair.solver.state import ClusterState
from corepair.solver.strategy import STRATEGIES
from support.fleets import (
    generate_host,
    generate_vm,
    make_fleet,
    make_host,
    make_vm,
)


def place_vm(state, vm, strategy="balanced"):
    [chosen] = rank_hosts(state, vm, strategy)
    state.assign_vm(vm, chosen)
    return chosen


@pytest.mark.parametrize("seed", range(40))
def test_every_strategy_ranks_by_added_stranded_threads(seed):
    rng = random.Random(seed)
    hosts = [
        replace(
            generate_host(rng, f"h{n}"),
            boundary="vm",
            smt_leaks=False,
            mitigated=True,
            scheduler="linux",
        )
        for n in range(6)
    ]
    state = ClusterState(make_fleet(*hosts))
    for step in range(25):
        vm, strategy = generate_vm(rng, f"v{step}"), rng.choice(STRATEGIES)
        ranked = rank_hosts(state, vm, strategy, limit=6)
        added = [explain_placement(state, vm, name).stranded_threads_added for name in ranked]
        assert added == sorted(added)
        if ranked:
            state.assign_vm(vm, ranked[0])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_odd_vms_of_one_tenant_share_core(strategy):
    state = ClusterState(
        make_fleet(make_host("a"), make_host("b"), make_vm("first", 1, "tenant", host="b"))
    )
    second = make_vm("second", 1, "tenant")
    assert rank_hosts(state, second, strategy) == ["b"]
    assert str(explain_placement(state, second, "b", strategy)) == (
        f"on b it takes no core and fills 1 stranded thread ({strategy})"
    )


@pytest.mark.parametrize("vcpus", [1, 2])
def test_hosts_with_scarce_boundaries_rank_last(vcpus):
    state = ClusterState(
        make_fleet(
            make_host("off", boundary="process"),
            make_host("cookies"),
            make_host("plain", 4, boundary="host"),
        )
    )
    assert rank_hosts(state, make_vm(vcpus=vcpus, boundary="host"), limit=3) == [
        "plain",
        "cookies",
        "off",
    ]
    assert rank_hosts(state, make_vm(vcpus=vcpus), limit=3) == ["cookies", "off"]


@pytest.mark.parametrize(
    ("strategy", "hosts"), [("pack", "aaaabb"), ("spread", "ababab"), ("balanced", "aabbab")]
)
def test_balanced_packs_physical_cores_and_spreads_overcommit(strategy, hosts):
    state = ClusterState(make_fleet(make_host("a", 2, cpu_ratio=2), make_host("b", 2, cpu_ratio=2)))
    assert "".join(place_vm(state, make_vm(f"v{n}", 2), strategy) for n in range(6)) == hosts


def test_soft_group_outranks_pairing_and_is_not_mandatory():
    state = ClusterState(
        make_fleet(make_host("a"), make_host("b"), Group("g", "anti-affinity", soft=True))
    )
    chosen = [place_vm(state, make_vm(f"v{n}", 1, "tenant", groups=["g"])) for n in range(3)]
    assert chosen == ["a", "b", "a"]


def test_first_affinity_member_gets_host_with_most_free_capacity():
    state = ClusterState(
        make_fleet(
            make_host("a"), make_host("b"), make_vm("big", 6, host="a"), Group("g", "affinity")
        )
    )
    assert [place_vm(state, make_vm(f"v{n}", 2, groups=["g"])) for n in range(3)] == ["b"] * 3


def test_rank_hosts_applies_candidates_exclusions_and_avoided_hosts():
    state = ClusterState(make_fleet(make_host("a"), make_host("b"), make_host("c"), make_host("d")))
    state.set_flag("unobserved", "b", True)
    candidates, excluded = (
        state.build_mask(["b", "c", "d", "gone"]),
        {"unobserved": state.get_flag_mask("unobserved")},
    )
    assert rank_hosts(
        state, make_vm(), "pack", 4, candidates, excluded, avoided=state.build_mask(["c"])
    ) == [
        "d",
        "c",
    ]
    assert str(summarize_rejections(state, make_vm(vcpus=99), candidates, excluded)) == (
        "0 of 3 hosts fit: 2 have fewer cores than the VM needs, 1 has a silent agent"
    )


def test_rank_hosts_handles_empty_fleet_and_host_without_cores():
    assert rank_hosts(ClusterState(make_fleet()), make_vm()) == []
    state = ClusterState(make_fleet(make_host("a", 0, 0), make_host("b", cpu_ratio=2)))
    for strategy in STRATEGIES:
        assert rank_hosts(state, make_vm(), strategy, 2) == ["b"]
