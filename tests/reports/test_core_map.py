from collections import Counter

import pytest

from corepair.placement.cpu_cost import count_threads
from corepair.placement.occupancy import Occupancy
from corepair.reports.core_map import build_core_map
from corepair.reports.core_map_html import COLOR_COUNT, assign_color_classes
from corepair.reports.core_map_terminal import render_core_maps
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


@pytest.mark.parametrize("seed", range(60))
def test_core_map_matches_host_load(seed):
    occupancy = Occupancy(generate_random_fleet(seed, vms=24, placed=1, legal=seed % 4 > 0))
    for name, residents in occupancy.residents.items():
        core_map, load = (
            build_core_map(occupancy.hosts[name], residents.values()),
            occupancy.loads[name],
        )
        threads = Counter(thread for core in core_map.cores for thread in core.threads)
        assert threads["busy"] == sum(map(count_threads, residents.values()))
        assert threads["stranded"] == load.stranded_threads
        if not load.list_exceeded_limits():
            assert all(core.section != "overfull" for core in core_map.cores)


def test_terminal_map_is_readable_without_color():
    vms = [
        make_vm("web-1", 1, "tenant", host="h"),
        make_vm("web-2", 1, "tenant", host="h"),
        make_vm("[red]db", 3, host="h"),
        make_vm("vault", 1, "process", host="h"),
    ]
    occupancy = Occupancy(make_fleet(make_host(cores=6, reserved_cores=1, smt_leaks=False), *vms))
    assert render_core_maps(occupancy, 80).plain.splitlines()[1:6] == [
        "h  4 of 5 cores, 4 of 64 GB, 1 stranded",
        "  AA BB B! C- .. ##",
        "    A tenant acme: web-1, web-2",
        "    B VM [red]db (vm)",
        "    C VM vault (process)",
    ]


def test_terminal_map_marks_host_without_isolation():
    hosts = (
        make_host("smt", boundary="host"),
        make_host("none", boundary="host", threads_per_core=1),
    )
    lines = render_core_maps(Occupancy(make_fleet(*hosts)), 80).plain.splitlines()
    assert [line.split()[0] for line in lines if "no isolation" in line] == ["smt"]


def test_domains_get_distinct_colors():
    vms = [make_vm(f"v{index}", 1, "tenant", f"t{index}") for index in range(COLOR_COUNT)]
    assert (
        len(set(assign_color_classes(build_core_map(make_host(cores=COLOR_COUNT), vms))))
        == COLOR_COUNT
    )


def test_unpaired_threads_take_single_cores():
    occupancy = Occupancy(
        make_fleet(make_host(cores=4, single_cores=3), make_vm(vcpus=5, host="h"))
    )
    assert render_core_maps(occupancy, 80).plain.splitlines()[2] == "  AA A A A"
