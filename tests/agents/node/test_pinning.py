"""Pinning conflicts, with affinities from a table so that any machine can run the tests."""

import pytest

from corepair.agents.node import pinning
from support.hypervisor import build_policy, write_cpus


@pytest.fixture
def find_conflicts(hypervisor, node, monkeypatch):
    write_cpus(hypervisor.root, [(0, 1), (2, 3), (4, 5)])

    def find_with_affinities(affinities, *policies):
        monkeypatch.setattr(pinning, "_get_affinity", lambda t: frozenset(affinities.get(t, ())))
        node.discover_guests(build_policy(*policies))
        return pinning.find_conflicts(node)

    return find_with_affinities


@pytest.mark.parametrize(("boundary", "expected_count"), [("process", 1), ("vm", 0)])
def test_vcpus_on_one_core_conflict_only_in_a_process_vm(
    hypervisor, find_conflicts, boundary, expected_count
):
    vm = hypervisor.start_vm("a", 2)
    affinities = {vm.vcpus[0]: {0}, vm.vcpus[1]: {1}, vm.pid: {0, 1}}
    conflicts = find_conflicts(affinities, vm.build_policy_entry(boundary, dedicated=True))
    expected = f"vCPUs of {vm.id} that its boundary keeps apart are pinned to the core of CPUs 0,1"
    assert conflicts == (expected,) * expected_count


@pytest.mark.parametrize(
    ("emulator_cpus", "expected"),
    [
        ((4, 5), ["the emulator threads of a, b are pinned to the core of CPUs 4,5"]),
        ((4, 1), ["the emulator thread of b and vCPUs of a are pinned to the core of CPUs 0,1"]),
        ((1, 4), []),
    ],
)
def test_emulator_thread_beside_another_vm_is_reported(
    hypervisor, find_conflicts, emulator_cpus, expected
):
    a, b = (hypervisor.start_vm(name, 1) for name in "ab")
    affinities = {a.vcpus[0]: {0}, b.vcpus[0]: {2}}
    affinities |= {vm.pid: {cpu} for vm, cpu in zip((a, b), emulator_cpus, strict=True)}
    assert list(find_conflicts(affinities)) == expected
