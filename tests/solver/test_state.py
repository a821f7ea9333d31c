import random

import pytest

from corepair.solver.state import UNASSIGNED, ClusterState
from support.counted_resources import add_random_resources
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


def take_snapshot(state):
    idle_threads = {name: state.get_idle_threads(name) for name in ("host", "tenant:a")}
    return (
        state.assignment.tolist(),
        state.move_count,
        state.free.tolist(),
        state.max_memory_mb.tolist(),
        {name: set(residents) for name, residents in state.occupancy.residents.items()},
        {name: set(members.scopes) for name, members in state.occupancy.group_members.items()},
        {name: array.tolist() for name, array in idle_threads.items() if array is not None},
    )


def make_random_state(seed):
    fleet = add_random_resources(generate_random_fleet(seed, 5, 14, 0.7), seed)
    return fleet, ClusterState(fleet, list(fleet.vms.values()))


def move_random_vms(rng, state):
    for _ in range(rng.randint(0, 8)):
        state.move_vm(rng.randrange(len(state.vms)), rng.randrange(UNASSIGNED, len(state.hosts)))


@pytest.mark.parametrize("seed", range(20))
def test_restore_checkpoint_undoes_nested_changes(seed):
    rng, (_, state) = random.Random(seed), make_random_state(seed)
    stack = []
    for _ in range(4):
        stack.append((state.create_checkpoint(), take_snapshot(state)))
        move_random_vms(rng, state)
    for checkpoint, expected in reversed(stack):
        for _ in range(2):
            move_random_vms(rng, state)
            state.restore_checkpoint(checkpoint)
            assert take_snapshot(state) == expected


@pytest.mark.parametrize("seed", range(20))
def test_incremental_arrays_equal_those_of_new_state(seed):
    rng, (fleet, state) = random.Random(seed), make_random_state(seed)
    take_snapshot(state)
    move_random_vms(rng, state)
    host_names = [*state.host_names, None]
    placements = {
        vm.name: host_names[index] for vm, index in zip(state.vms, state.assignment, strict=True)
    }
    assert (
        take_snapshot(state)[2:]
        == take_snapshot(ClusterState(fleet.with_placements(placements)))[2:]
    )
    assert state.move_count == (state.assignment != state.origin).sum()
    for index, load in enumerate(state.loads):
        usage = [load.get_usage(name) for name in state.resource_classes]
        assert state.usage[index].tolist() == list(state.build_usage_row(load)) == usage
        assert state.capacity[index].tolist() == [
            load.capacity.get_limit(name) for name in state.resource_classes
        ]


def test_apply_assignment_returns_to_saved_solution():
    rng, (_, state) = random.Random(1), make_random_state(1)
    assignment, expected = state.assignment.copy(), take_snapshot(state)
    while take_snapshot(state) == expected:
        move_random_vms(rng, state)
    state.apply_assignment(assignment)
    assert take_snapshot(state) == expected


def test_temporary_changes_restores_migrating_vm_on_both_hosts_after_error():
    vm = make_vm(host="a", migrating_to="b")
    state = ClusterState(make_fleet(*map(make_host, "abc"), vm), [vm])
    expected = take_snapshot(state)
    with pytest.raises(KeyError), state.temporary_changes():
        state.unassign_vm(vm, "a")
        state.unassign_vm(vm, "b")
        state.assign_vm(vm, "c")
        state.unassign_vm(vm, "a")
    assert take_snapshot(state) == expected


def test_changed_vms_and_hosts_are_listed_once():
    vms = [make_vm(name, host="a") for name in "xyz"]
    state = ClusterState(make_fleet(*map(make_host, "abc"), *vms), vms)
    assert state.pop_changed_hosts() == {0, 1, 2}
    checkpoint = state.create_checkpoint()
    for vm_index in (2, 0, 2):
        state.move_vm(vm_index, 1)
    assert state.list_changed_vms(checkpoint) == [2, 0]
    assert (state.pop_changed_hosts(), state.pop_changed_hosts()) == ({0, 1}, set())
