from dataclasses import replace

import pytest

from corepair.placement.resources import Inventory
from corepair.solver.construction.bundles import build_bundles
from corepair.solver.construction.context import PackingContext
from support.fleets import make_fleet, make_host, make_vm


@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_bundles_fill_whole_cores_within_a_tenant(width):
    vms = [make_vm(f"{t}{n}", 1, "tenant", t) for t in "ab" for n in range(2 * width)]
    context = PackingContext(make_fleet(make_host(cores=16, threads_per_core=width), *vms))
    bundles = build_bundles(context, vms)
    assert [len(bundle) for bundle in bundles] == [width] * 4
    assert all(len({vm.tenant for vm in bundle}) == 1 for bundle in bundles)


@pytest.mark.parametrize(("total", "expected_sizes"), [(1, [1, 1]), (4, [2])])
def test_bundles_stay_within_the_inventory_of_a_counted_class(total, expected_sizes):
    host = replace(make_host(), resources=(("VGPU", Inventory(total)),))
    vms = [replace(make_vm(name, 1, "tenant"), resources=(("VGPU", 1),)) for name in "ab"]
    bundles = build_bundles(PackingContext(make_fleet(host, *vms)), vms)
    assert [len(bundle) for bundle in bundles] == expected_sizes
