import random
from dataclasses import replace

import pytest

from corepair.control.plans.partitions import (
    extract_partition,
    merge_plans,
    partition_fleet,
    splits_migration_domain,
)
from corepair.placement.model import Group
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Move, Plan, WaveLimits, summarize_occupancy
from corepair.placement.plan_checker import check_plan, complete_move, get_move_error, start_move
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


def plan_random_moves(part, rng):
    """Plan random legal moves, one per wave, with knowledge of one partition only."""
    occupancy, moves = Occupancy(part), []
    before = summarize_occupancy(occupancy)
    for name in rng.choices(list(part.vms), k=30) if part.vms else ():
        source = next(host for host, vms in occupancy.residents.items() if name in vms)
        move = Move(name, source, rng.choice(list(part.hosts)), "")
        if get_move_error(occupancy, move) is None:
            start_move(occupancy, move)
            complete_move(occupancy, move)
            moves.append((move,))
    return Plan(
        "pair",
        tuple(moves),
        before,
        summarize_occupancy(occupancy),
        "optimal",
        0,
        limits=WaveLimits(2, 2),
    )


def test_merged_partition_plans_are_legal_for_full_fleet():
    split_count = 0
    for seed in range(200):
        full_fleet, rng = (
            generate_random_fleet(seed, hosts=8, vms=20, placed=1),
            random.Random(seed),
        )
        hosts = {
            n: replace(h, migration_domain=rng.choice("ab")) for n, h in full_fleet.hosts.items()
        }
        full_fleet = replace(full_fleet, hosts=hosts)
        parts = partition_fleet(full_fleet, 2)
        assert sorted(name for part in parts for name in part) == sorted(hosts)
        plan = merge_plans(
            [plan_random_moves(extract_partition(full_fleet, part), rng) for part in parts]
        )
        assert check_plan(full_fleet, plan.waves, plan.limits) is None, seed
        after = Occupancy(plan.apply_to_fleet(full_fleet))
        assert plan.after.stranded_threads == after.stranded_threads
        split_count += len(parts) > 1 and len(plan.moves) > 3
    assert split_count > 50


def test_small_domains_share_partition_without_being_split():
    full_fleet = make_fleet(*(make_host(f"h{n}", migration_domain=f"d{n // 2}") for n in range(10)))
    parts = partition_fleet(full_fleet, 4)
    assert list(map(len, parts)) == [4, 4, 2]
    assert not splits_migration_domain(full_fleet, parts)


@pytest.mark.parametrize(
    ("group", "racks", "parts"),
    [
        (Group("g", "anti-affinity", "host"), "aa", 2),
        (Group("g", "anti-affinity", "rack"), "ab", 2),
        (Group("g", "anti-affinity", "rack"), "aa", 1),
        (Group("g", "affinity", "rack"), "aa", 1),
        (Group("g", "affinity", "rack", soft=True), "aa", 2),
    ],
)
def test_zones_share_partition_only_if_hard_group_couples_them(group, racks, parts):
    hosts = [make_host(zone, zone=zone, rack=rack) for zone, rack in zip("xy", racks, strict=True)]
    vms = [make_vm(zone, host=zone, groups=["g"]) for zone in "xy"]
    assert len(partition_fleet(make_fleet(group, *hosts, *vms), 1)) == parts


def test_vm_migrating_between_partitions_counts_in_both():
    full_fleet = make_fleet(
        make_host("x"), make_host("y"), make_vm("a", host="x", migrating_to="y")
    )
    for name in "xy":
        assert extract_partition(full_fleet, [name]).vms["a"] == make_vm(
            "a", host=name, movable=False
        )
