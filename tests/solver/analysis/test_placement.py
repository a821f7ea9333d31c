from corepair.placement.resources import Inventory
from corepair.solver.analysis.placement import admit_until_full, pack_all, pack_with_copies
from corepair.solver.state import ClusterState
from support.fleets import make_fleet, make_host, make_vm

GPU_HOST = make_host(cores=32, resources=(("VGPU", Inventory(2)),))


def make_gpu_vm(name):
    return make_vm(name, resources=(("VGPU", 1),))


def test_pack_all_evaluates_every_vm_after_time_limit():
    packing = pack_all(make_fleet(make_host(), make_vm(), make_vm("huge", 99)), "pack", 0)
    assert packing.placements == {"v": "h"}
    assert packing.unplaced["huge"].causes == {"too_few_cores": 1}


def test_admit_until_full_copies_counted_requests():
    admission = admit_until_full(ClusterState(make_fleet(GPU_HOST)), [make_gpu_vm("v")])
    assert (len(admission.added), admission.rejection.causes) == (2, {"VGPU": 1})


def test_pack_with_copies_adds_hosts_for_counted_class():
    fleet = make_fleet(*(make_gpu_vm(f"v{index}") for index in range(9)))
    packing = pack_with_copies(fleet, [GPU_HOST], 60)
    assert (packing.hosts_used, packing.unplaced) == (5, [])
