import json
import os
import signal
import subprocess
import sys

import pytest

from corepair.formats.fleet_file import read_fleet, write_fleet
from corepair.placement.checker import check_fleet
from corepair.solver.planners.pack import planner
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm
from support.prerequisites import REPOSITORY

PAIR = make_fleet(
    make_host("a"), make_host("b"), make_vm("web-1", 1, "tenant"), make_vm("web-2", 1, "tenant")
)


def test_place_prints_placements_as_json_and_writes_output(command):
    write_fleet(PAIR, "fleet.json")
    result = command("place", "fleet.json", "--json", "--output", "placed.yaml")
    assert result.status == 0
    assert result.json | {"seconds": 0} == {
        "strategy": "balanced",
        "status": "optimal",
        "objective": "hosts_used",
        "value": 1,
        "bound": 1,
        "gap": 0,
        "hosts_used": 1,
        "hosts_bound": 1,
        "stranded_threads": 0,
        "soft_group_misses": 0,
        "seconds": 0,
        "placements": {"web-1": "a", "web-2": "a"},
        "unplaced": {},
        "causes": {},
    }
    placed = read_fleet("placed.yaml")
    assert placed == PAIR.with_placements(result.json["placements"]) and not check_fleet(placed)
    assert "Every VM has a host already" in command("place", "placed.yaml").out


def test_unplaceable_vm_is_reported_with_reason(command):
    hosts = make_host("plain", boundary="host"), make_host("small", 1)
    write_fleet(make_fleet(*hosts, make_vm("[b]big", 4), make_vm("fits")), "fleet.json")
    why = "0 of 2 hosts fit: 1 cannot isolate, 1 has fewer cores than the VM needs"
    result = command("place", "fleet.json", "--json")
    assert (result.status, result.json["unplaced"]) == (1, {"[b]big": why})
    assert result.json["causes"] == {"[b]big": {"isolation": 1, "too_few_cores": 1}}
    shown = command("place", "fleet.json")
    assert shown.status == 1
    assert all(text in shown.out for text in (f"[b]big: {why}", "Placed: 1 of 2 VMs", "A!"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--time-limit", "0"], "time limit must be"),
        (["--time-limit", "nan"], "time limit must be"),
        (["--strategy", "tight"], "'tight' is not one of"),
        (["--output", "absent/placed.json"], "there is no directory absent"),
        (["--apply"], "--apply needs --server"),
    ],
)
def test_place_with_invalid_option_exits_with_2(command, args, message):
    write_fleet(PAIR, "fleet.json")
    result = command("place", "fleet.json", *args)
    assert (result.status, result.out) == (2, "") and message in result.err


@pytest.mark.parametrize("interrupts", [1, 2])
def test_first_interrupt_returns_best_solution_and_second_exits(command, monkeypatch, interrupts):
    hosts = [make_host(f"h{n}", 10) for n in range(50)]
    write_fleet(make_fleet(*hosts, *(make_vm(f"v{n}", 12) for n in range(45))), "fleet.json")

    def send_interrupts(search):
        for _ in range(interrupts):
            signal.raise_signal(signal.SIGINT)
        while not search.budget.is_exhausted():
            pass

    monkeypatch.setattr(planner, "IMPROVEMENT_STAGES", [("waiting", send_interrupts)])
    result = command("place", "fleet.json", "--json")
    if interrupts == 1:
        assert (result.status, result.json["status"], result.json["hosts_used"]) == (
            0,
            "stopped",
            45,
        )
    else:
        assert (result.status, result.out) == (130, "")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def in_a_new_process(path, hash_seed):
    script = (
        "import sys; from corepair.cli.main import main; main(sys.argv[1:]);"
        "print('ortools' in sys.modules, file=sys.stderr)"
    )
    environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(REPOSITORY / "src")}
    command = [sys.executable, "-c", script, "place", path, "--strategy", "pack", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout) | {"seconds": 0}, done.stderr.strip() == "True"


def test_place_is_deterministic_across_processes(tmp_path):
    write_fleet(generate_random_fleet(3, hosts=8, vms=22), path := tmp_path / "fleet.json")
    first, searched = in_a_new_process(path, "1")
    assert searched and in_a_new_process(path, "2")[0] == first


def test_or_tools_is_not_imported_when_initial_solution_meets_bounds(tmp_path):
    write_fleet(PAIR, path := tmp_path / "fleet.json")
    assert in_a_new_process(path, "1")[1] is False


def test_live_fleet_changes_only_with_apply(command, serve, sqlite_url, monkeypatch):
    server = serve(sqlite_url)
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)
    write_fleet(PAIR, "fleet.json")
    assert command("fleet", "load", "fleet.json", "--server", server.url).status == 0

    def list_unplaced_vms():
        return command("check", "--server", server.url, "--json").json["unplaced"]

    shown = command("place", "--server", server.url)
    assert "Placed: 2 of 2 VMs" in shown.out and "Nothing was changed" in shown.out
    assert list_unplaced_vms() == ["web-1", "web-2"]
    applied = command("place", "--server", server.url, "--apply", "--json")
    assert (applied.status, len(applied.json["placements"]), list_unplaced_vms()) == (0, 2, [])
