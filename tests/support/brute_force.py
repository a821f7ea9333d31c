"""Enumerates every legal placement of a few VMs, using only the scalar capacity rule."""

from corepair.placement.occupancy import Occupancy
from support.fleets import generate_random_fleet


def enumerate_legal_packings(fleet):
    """Yields placements and their occupancy. Both change with the next one."""
    occupancy = Occupancy(fleet)
    unplaced_vms = [vm for vm in fleet.vms.values() if vm.host is None]
    placements = {}

    def extend_packing(position):
        if position == len(unplaced_vms):
            yield placements, occupancy
            return
        vm = unplaced_vms[position]
        for host in fleet.hosts:
            if occupancy.get_rejection_cause(vm, host) is None:
                occupancy.add_vm(vm, host)
                placements[vm.name] = host
                yield from extend_packing(position + 1)
                del placements[vm.name]
                occupancy.remove_vm(vm, host)
        yield from extend_packing(position + 1)

    return extend_packing(0)


def count_vcpus(fleet, placements):
    return sum(fleet.vms[name].vcpus for name in placements)


def count_soft_group_misses(occupancy):
    return sum(
        members.count_misplaced()
        for members in occupancy.group_members.values()
        if members.group.soft
    )


def generate_small_fleet(seed):
    """Small enough for exhaustive search. Some VMs are placed, illegally in every third fleet."""
    return generate_random_fleet(
        seed, hosts=3, vms=6, placed=(0, 0.3, 0.4)[seed % 3], legal=seed % 3 != 2
    )
