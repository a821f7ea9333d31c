import random
from dataclasses import replace

import numpy as np
import pytest

from corepair.placement.constraints import (
    AgentAvailability,
    MigrationDomain,
    get_ineligibility_cause,
)
from corepair.placement.model import BOUNDARIES
from corepair.solver import filters
from corepair.solver.state import CORES, MEMORY, ClusterState
from support.counted_resources import add_random_resources, with_random_resources
from support.fleets import (
    generate_host,
    generate_random_fleet,
    generate_vm,
    make_fleet,
    make_host,
    make_vm,
)


def list_hosts(state, mask):
    return {state.host_names[index] for index in np.flatnonzero(mask)}


def assert_matches_scalar_form(state, vm):
    occupancy = state.occupancy
    candidates = [name for name in occupancy.hosts if vm.name not in occupancy.residents[name]]
    feasible = {name for name in candidates if occupancy.get_rejection(vm, name) is None}
    eligible = {h.name for h in occupancy.hosts.values() if not get_ineligibility_cause(h, vm)}
    assert list_hosts(state, filters.find_feasible_hosts(state, vm)) == feasible
    assert list_hosts(state, filters.find_eligible_hosts(state, vm)) == eligible
    assert filters.summarize_rejections(state, vm) == occupancy.summarize_rejections(vm, candidates)
    cores, idle_threads = filters.compute_added_cost(state, vm)
    for name in eligible:
        index, load = state.host_indexes[name], occupancy.loads[name]
        assert (cores[index], idle_threads[index]) == load.compute_added_cost(vm)
        if vm.boundary in ("vm", "process"):
            assert filters.count_fitting_copies(state, vm)[index] == load.count_fitting_copies(vm)


@pytest.mark.parametrize("seed", range(60))
def test_filters_match_scalar_form_after_random_changes(seed):
    rng = random.Random(seed)
    fleet = generate_random_fleet(seed, 5, 12, 0.8, seed % 3 > 0)
    has_resources = seed % 2
    state = ClusterState(add_random_resources(fleet, seed) if seed % 4 == 1 else fleet)
    occupancy = state.occupancy
    for step in range(60):
        vm = generate_vm(rng, f"n{step}", list(fleet.groups))
        vm = with_random_resources(rng, vm) if has_resources else vm
        assert_matches_scalar_form(state, vm)
        name, sample = rng.choice(list(occupancy.hosts)), rng.random()
        residents = list(occupancy.residents[name].values())
        if residents:
            assert_matches_scalar_form(state, replace(residents[0], host=name))
        if sample < 0.5:
            feasible = list_hosts(state, filters.find_feasible_hosts(state, vm))
            state.assign_vm(vm, min(feasible, default=name))
        elif sample < 0.75 and residents:
            state.unassign_vm(rng.choice(residents), name)
        elif sample < 0.85:
            host = generate_host(rng, rng.choice([name, f"x{step}"]))
            state.put_host(with_random_resources(rng, host) if has_resources else host)
        elif sample < 0.9:
            state.put_host(occupancy.hosts[name], residents[1:])
        elif sample < 0.95 and fleet.groups:
            group = rng.choice(list(fleet.groups.values()))
            state.put_group(replace(group, scope=rng.choice(["host", "rack"])))
        elif len(occupancy.hosts) > 2:
            state.remove_host(name)


def list_excluded(state, exclusions):
    """The first cause that excludes each host."""
    return {
        name: cause
        for cause, mask in reversed(exclusions.items())
        for name in list_hosts(state, mask)
    }


def list_rejected(constraint, vm, host_names):
    rejections = {name: constraint.get_rejection(vm, name) for name in host_names}
    return {name: rejection.cause for name, rejection in rejections.items() if rejection}


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_agent_exclusions_match_scalar_form(boundary):
    state, vm = ClusterState(make_fleet(*map(make_host, "abcd"))), make_vm(boundary=boundary)
    for flag, names in (("unobserved", "ab"), ("not_adopted", "bc")):
        for name in names:
            state.set_flag(flag, name, True)
    expected = list_rejected(AgentAvailability({"a", "b"}, {"b", "c"}), vm, "abcd")
    assert list_excluded(state, filters.get_agent_exclusions(state, vm)) == expected
    assert expected.get("a") == (None if boundary == "host" else "unobserved")


def test_migration_exclusions_match_scalar_form_after_host_changes_domain():
    state = ClusterState(make_fleet(make_host("a"), make_host("b", migration_domain="x")))
    constraint = MigrationDomain(state.occupancy.hosts, "x")
    for expected in ({"a": "migration_domain"}, {}):
        assert list_rejected(constraint, make_vm(), "ab") == expected
        assert list_excluded(state, filters.get_migration_exclusions(state, "x")) == expected
        state.put_host(make_host("a", migration_domain="x"))


def test_find_fitting_hosts_keeps_reserved_capacity_free():
    state = ClusterState(make_fleet(*(make_host(name, 4, 4096) for name in "abc")))
    reserved = {CORES: np.array([4.0, 3, 0]), MEMORY: np.array([0.0, 3072, 3073])}
    assert list_hosts(state, filters.find_fitting_hosts(state, make_vm(), None, reserved)) == {"b"}
