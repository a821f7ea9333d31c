from dataclasses import replace

import pytest

from corepair.formats.planning import read_mix, read_models, read_scenarios
from corepair.placement.errors import InputError
from corepair.placement.model import Tier
from support.fleets import make_fleet, make_host, make_vm

FLEET = replace(
    make_fleet(
        make_host("a[1]", rack="r1"),
        make_host("b-1", rack="r1"),
        make_host("b-2", rack="r2"),
        make_vm("x", 2, host="b-1", paired=True, traits=["ssd", "gpu"]),
        make_vm("y", tenant="other", boundary="host", host="b-2"),
    ),
    tiers={"gold": Tier("gold", "vm", frozenset({"ssd"}), paired=True)},
    tenants={"acme": "gold"},
)


def apply_changes(*changes):
    return read_scenarios([{"name": "s", "changes": list(changes)}], FLEET, None)[1].fleet


@pytest.mark.parametrize(
    ("where", "left"),
    [
        ("b-*", ["a[1]"]),
        ("a[1]", ["b-1", "b-2"]),
        (["a*", "b-2"], ["b-1"]),
        ({"name": "b-?", "Rack": "r1"}, ["a[1]", "b-2"]),
    ],
)
def test_host_selector_matches_name_pattern_or_all_keys(where, left):
    assert list(apply_changes({"remove_hosts": where}).hosts) == left


def test_lowering_tier_removes_only_old_tier_attributes():
    after = apply_changes({"set_tier": {"tenants": "acme", "tier": "tenant"}}).vms
    assert (after["x"].boundary, after["x"].paired, after["x"].traits) == ("tenant", False, {"gpu"})
    assert after["y"] == FLEET.vms["y"]


def test_changes_apply_in_order_and_new_vms_inherit_tier():
    new = {"name": "n", "count": 2, "tenant": "acme", "vcpus": 2, "memory_mb": 1}
    after = apply_changes({"add_vms": new}, {"set_vms": {"where": "n-2", "vcpus": 4}}).vms
    assert [(after[n].vcpus, after[n].paired) for n in ("n-1", "n-2")] == [(2, True), (4, True)]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"remove_host": "b-1"}, 'did you mean "remove_hosts"'),
        ({"remove_hosts": "b-3"}, 'remove_hosts: unknown host "b-3"'),
        ({"remove_hosts": None}, "no host matches"),
        ({"remove_hosts": {}}, "no host matches"),
        ({"remove_hosts": "b-1", "remove_vms": "x"}, "exactly one"),
        ({"set_hosts": {"boundry": "vm"}}, 'did you mean "boundary"'),
        ({"set_hosts": {"where": "b-1"}}, "sets nothing"),
        ({"set_hosts": {"where": None, "cpu_ratio": 2}}, "no host matches"),
        ({"set_hosts": {"reserved_cores": 9}}, "reserved_cores must be from 0 to 4"),
        ({"set_tier": {"tier": "gld"}}, 'did you mean "gold"'),
        ({"set_tier": {"tenants": [], "tier": "gold"}}, "no tenant"),
        ({"add_hosts": {"name": "b-1", "cores": 1, "memory_mb": 1, "boundary": "vm"}}, "already"),
        ({"add_vms": {"name": "n"}}, 'add_vms: the key "tenant" is missing'),
    ],
)
def test_invalid_change_is_reported_with_location(change, complaint):
    with pytest.raises(InputError, match=rf"^scenarios\[0\]: changes\[0\]: .*{complaint}"):
        apply_changes(change)


def test_mix_applies_tenant_tier_and_rejects_host():
    ((new, count),) = read_mix(
        [{"VCPUs": 2, "memory_mb": 1, "tenant": "acme", "count": 3}], FLEET, None
    )
    assert (new.boundary, new.paired, count) == ("vm", True, 3)
    with pytest.raises(InputError, match='unknown key "host"'):
        read_mix([{"vcpus": 2, "memory_mb": 1, "host": "b-1"}], FLEET, None)


def test_model_price_must_be_non_negative():
    entry = {"name": "m", "cores": 1, "memory_mb": 1, "boundary": "vm"}
    assert str(read_models([entry | {"price": "10.50"}])[0][1]) == "10.50"
    with pytest.raises(InputError, match=r"models\[0\]: price must be from 0"):
        read_models([entry | {"price": -1}])
