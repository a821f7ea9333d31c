from dataclasses import replace

import pytest

from corepair.placement.checker import InvalidSolutionError
from corepair.placement.model import Group
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import Move, WaveLimits
from corepair.placement.plan_checker import check_plan, verify_plan
from support.fleets import make_fleet, make_host, make_vm


def parse_waves(*texts):
    """Each text is one wave: "v:a>b w:b>c"."""
    return [
        [Move(*word.replace(":", ">").split(">"), "reason") for word in text.split()]
        for text in texts
    ]


def get_plan_error(fleet, *texts, limits=None):
    violation = check_plan(fleet, parse_waves(*texts), limits)
    return violation and str(violation)


FULL_PAIR = make_fleet(
    *(make_host(name, cores=1) for name in "abc"),
    make_vm("v", 2, host="a"),
    make_vm("w", 2, host="b"),
)


def test_capacity_is_free_only_in_wave_after_vm_leaves():
    assert get_plan_error(FULL_PAIR, "w:b>c", "v:a>b") is None
    assert (
        get_plan_error(FULL_PAIR, "w:b>c v:a>b") == "wave 1: v may not go to b, which lacks cores"
    )


def test_swap_requires_spare_host():
    assert "lacks cores" in get_plan_error(FULL_PAIR, "v:a>b w:b>a")
    assert get_plan_error(FULL_PAIR, "v:a>c", "w:b>a", "v:c>b") is None


def test_concurrent_moves_cannot_share_free_capacity():
    assert (
        get_plan_error(FULL_PAIR, "v:a>c w:b>c") == "wave 1: w may not go to c, which lacks cores"
    )


def test_overfull_host_rejects_vm_that_adds_no_core():
    vms = [
        make_vm(name, boundary="tenant", host=host)
        for name, host in zip("uvwx", "aaab", strict=True)
    ]
    assert "lacks cores" in get_plan_error(
        make_fleet(make_host("a", cores=1), make_host("b"), *vms), "x:b>a"
    )


@pytest.mark.parametrize(
    ("parts", "wave", "message"),
    [
        ([make_vm(host="a", movable=False)], "v:a>b", "v is not movable"),
        ([make_vm(host="a", migrating_to="c")], "v:a>b", "already migrating to c"),
        ([make_vm(host="c")], "v:a>b", "v is not on a"),
        ([], "v:a>b", "v is not on a"),
        ([make_vm(host="a")], "v:a>a", "already on a"),
        ([make_vm(host="a")], "v:a>gone", "there is no host gone"),
        ([make_vm(host="a")], "v:a>b v:a>c", "moves twice at once"),
        (
            [make_vm(host="a"), make_host("b", migration_domain="x")],
            "v:a>b",
            "another migration domain",
        ),
        ([make_vm(host="a"), make_host("b", state="maintenance")], "v:a>b", "is not active"),
        ([make_vm(host="a"), make_host("b", boundary="host")], "v:a>b", "cannot isolate"),
        ([make_vm(host="a"), make_host("a", state="down")], "v:a>b", "cannot be live-migrated"),
    ],
)
def test_invalid_move_is_reported_with_cause(parts, wave, message):
    assert message in get_plan_error(
        make_fleet(make_host("a"), make_host("b"), make_host("c"), *parts), wave
    )


def test_evacuation_requires_source_to_be_down():
    restart = [[replace(parse_waves("v:a>b")[0][0], kind="evacuate")]]
    assert (
        check_plan(
            make_fleet(make_host("a", state="down"), make_host("b"), make_vm(host="a")), restart
        )
        is None
    )
    assert "is not down" in str(
        check_plan(make_fleet(make_host("a"), make_host("b"), make_vm(host="a")), restart)
    )


def make_group_fleet(policy, member_hosts, scope="host"):
    hosts = [make_host(name, rack=rack) for name, rack in zip("abcd", "1123", strict=True)]
    vms = [make_vm(f"v{n}", host=host, groups=["g"]) for n, host in enumerate(member_hosts)]
    return make_fleet(Group("g", policy, scope), *hosts, *vms)


def test_migrating_vm_counts_once_in_each_anti_affinity_scope():
    fleet = make_group_fleet("anti-affinity", "ac", "rack")
    assert get_plan_error(fleet, "v0:a>b") is None
    assert "anti-affinity" in get_plan_error(fleet, "v0:a>d v1:c>b")
    assert get_plan_error(fleet, "v0:a>d", "v1:c>b") is None


def test_affinity_members_cannot_leave_scope_together():
    assert "affinity" in get_plan_error(make_group_fleet("affinity", "aa"), "v0:a>b v1:a>b")


def test_vm_cannot_join_affinity_member_that_is_also_moving():
    assert "move with it" in get_plan_error(make_group_fleet("affinity", "ab"), "v0:a>b v1:b>a")


def test_split_group_may_merge_at_smaller_part_only_completely():
    fleet = make_group_fleet("affinity", "aaab")
    assert get_plan_error(fleet, "v0:a>b") == "the plan splits group g further"
    assert get_plan_error(fleet, "v0:a>b", "v1:a>b v2:a>b") is None


def test_wave_limits_count_incoming_and_outgoing_moves():
    fleet = make_fleet(
        make_host("a"),
        make_host("b"),
        make_host("c"),
        make_vm("v", host="a"),
        make_vm("w", host="b"),
    )
    assert get_plan_error(fleet, "v:a>b w:b>c", limits=WaveLimits(2, 2)) is None
    assert "b has 2 moves at once" in get_plan_error(fleet, "v:a>b w:b>c", limits=WaveLimits(1, 2))
    assert "2 moves run at once" in get_plan_error(fleet, "v:a>b w:b>c", limits=WaveLimits(2, 1))


def test_verify_plan_raises_for_invalid_plan():
    with pytest.raises(InvalidSolutionError, match="lacks cores"):
        verify_plan(Occupancy(FULL_PAIR), parse_waves("v:a>b"))
