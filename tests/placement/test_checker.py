import pytest

from corepair.placement.checker import (
    InvalidSolutionError,
    check_fleet,
    find_soft_group_violations,
    verify_placements,
)
from corepair.placement.model import Group, Tier, apply_tier
from corepair.placement.occupancy import Occupancy
from corepair.placement.rejections import RejectionSummary
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


def test_overfull_host_is_reported_once_with_excess():
    [violation] = check_fleet(
        make_fleet(make_host(cores=2), make_vm("a", 3, host="h"), make_vm("b", 3, host="h"))
    )
    assert (violation.rule, violation.host, violation.vms, violation.excess) == (
        "cores",
        "h",
        ("a", "b"),
        2,
    )
    assert violation.message == "h is overfull: its VMs need 4 cores and it offers 2"


@pytest.mark.parametrize(
    ("host_fields", "vm_fields", "rule"),
    [
        ({"state": "maintenance"}, {}, "inactive"),
        ({"zone": "east"}, {"zone": "west"}, "zone"),
        ({}, {"traits": ["ssd"]}, "traits"),
        ({"boundary": "host"}, {}, "isolation"),
    ],
)
def test_ineligible_host_is_reported(host_fields, vm_fields, rule):
    [violation] = check_fleet(make_fleet(make_host(**host_fields), make_vm(host="h", **vm_fields)))
    assert (violation.rule, violation.vms) == (rule, ("v",))


def test_migrating_vm_counts_on_both_hosts():
    moving = make_vm("moving", 2, host="a", migrating_to="b")
    [violation] = check_fleet(
        make_fleet(make_host("a"), make_host("b", 1), make_vm(host="b"), moving)
    )
    assert (violation.rule, violation.host) == ("cores", "b")


def test_migrating_vm_counts_once_per_scope():
    parts = (
        make_host("a", rack="1"),
        make_host("b", rack="1"),
        make_host("c", rack="2"),
        Group("g", "anti-affinity", "rack"),
    )
    assert check_fleet(make_fleet(*parts, make_vm(host="a", migrating_to="b", groups="g"))) == []
    [violation] = check_fleet(
        make_fleet(
            *parts,
            make_vm(host="a", migrating_to="c", groups="g"),
            make_vm("w", host="c", groups="g"),
        )
    )
    assert (violation.rule, violation.group) == ("anti_affinity", "g")


@pytest.mark.parametrize("policy", ["affinity", "anti-affinity"])
def test_hosts_without_rack_violate_both_rack_policies(policy):
    members = make_vm("v", host="a", groups="g"), make_vm("w", host="b", groups="g")
    assert (
        len(
            check_fleet(
                make_fleet(make_host("a"), make_host("b"), Group("g", policy, "rack"), *members)
            )
        )
        == 1
    )


def test_affinity_member_may_migrate_only_to_merge_split_group():
    parts = (
        make_host("a"),
        make_host("b"),
        make_host("c"),
        Group("g", "affinity"),
        make_vm("v", host="a", groups="g"),
    )
    together, split = (make_vm("w", host=name, groups="g") for name in "ab")
    assert Occupancy(make_fleet(*parts, together)).get_rejection_cause(together, "b") == "affinity"
    occupancy = Occupancy(make_fleet(*parts, split))
    assert [occupancy.get_rejection_cause(split, name) for name in "ac"] == [None, "affinity"]


def test_new_affinity_member_must_join_largest_scope():
    members = (make_vm(f"v{n}", host=name, groups="g") for n, name in enumerate("aabbc"))
    occupancy = Occupancy(make_fleet(*map(make_host, "abc"), Group("g", "affinity"), *members))
    assert [occupancy.get_rejection_cause(make_vm(groups="g"), name) for name in "abc"] == [
        None,
        None,
        "affinity",
    ]


def test_soft_group_violation_is_not_hard_violation():
    fleet = make_fleet(
        make_host(),
        Group("g", "anti-affinity", soft=True),
        *(make_vm(n, host="h", groups="g") for n in "vw"),
    )
    assert check_fleet(fleet) == []
    assert [violation.group for violation in find_soft_group_violations(Occupancy(fleet))] == ["g"]


@pytest.mark.parametrize("seed", range(50))
def test_fleet_built_from_accepted_placements_has_no_violation(seed):
    assert check_fleet(generate_random_fleet(seed, hosts=5, vms=30, placed=1)) == []


def test_verify_placements_raises_for_invalid_placement():
    with pytest.raises(InvalidSolutionError, match="w may not go to h, which lacks cores"):
        verify_placements(
            make_fleet(make_host(cores=1), make_vm("v"), make_vm("w")), {"v": "h", "w": "h"}
        )


def test_rejection_summary_lists_causes_by_count():
    summary = RejectionSummary({"isolation": 88, "cores": 412})
    assert str(summary) == "0 of 500 hosts fit: 412 lack cores, 88 cannot isolate"


def test_apply_tier_never_weakens_vm():
    tier = Tier("gold", "tenant", frozenset({"ssd"}), paired=True)
    raised, unchanged = (
        apply_tier(make_vm(boundary="host"), tier),
        apply_tier(make_vm(boundary="process"), tier),
    )
    assert (raised.boundary, raised.paired, raised.traits) == ("tenant", True, {"ssd"})
    assert (unchanged.boundary, unchanged.paired) == ("process", False)
