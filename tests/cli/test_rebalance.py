import os
import signal

import pytest

from corepair.formats.fleet_file import write_fleet
from corepair.solver.planners import plan_search
from corepair.solver.sample_fleet import generate_fleet, place_randomly
from support.fleets import make_fleet, make_host, make_vm


def test_rebalance_prints_waves_and_output_needs_no_more_moves(command):
    write_fleet(place_randomly(generate_fleet(30, 300)), "fleet.json")
    args = "--goal", "consolidate", "--json"
    first = command("rebalance", "fleet.json", *args, "--output", "after.yaml")
    assert first.status == 0
    assert first.json["waves"][0][0].keys() >= {"vm", "source", "target", "reason"}
    again = command("rebalance", "after.yaml", *args).json
    assert (again["waves"], again["blocked"], again["before"]) == ([], {}, first.json["after"])


def test_blocked_drain_exits_with_1_and_prints_names_literally(command):
    guests = make_vm("[bold]v", host="a"), make_vm("[/red]", host="a", movable=False)
    write_fleet(make_fleet(make_host("a"), make_host("b"), *guests), "fleet.yaml")
    result = command("rebalance", "fleet.yaml", "--goal", "drain", "--host", "a")
    assert result.status == 1
    assert ["1", "[bold]v", "a", "b", "drains", "a"] in map(str.split, result.out.splitlines())
    assert "[/red]: a is to be drained, but it is not movable" in result.out


@pytest.mark.parametrize(
    ("option", "args"),
    [
        ("--host=x", 'unknown host "x"'),
        ("--max-moves=-1", "0 or more"),
        ("--time-limit=nan", "time limit"),
        ("--parallel=0", "1 or more"),
        ("--headroom=10", "such as 0.1"),
        ("--spare-hosts=-1", "0 or more"),
    ],
)
def test_rebalance_with_invalid_option_exits_with_2(command, option, args):
    write_fleet(make_fleet(make_host()), "fleet.yaml")
    result = command("rebalance", "fleet.yaml", "--goal", "drain", option)
    assert (result.status, args in result.err) == (2, True)


def test_interrupt_prints_best_plan(command, monkeypatch):
    def press_ctrl_c(chain, _report_progress):
        os.kill(os.getpid(), signal.SIGINT)
        while not chain.context.budget.is_exhausted():
            pass
        return 0

    monkeypatch.setattr(plan_search, "consolidate_hosts", press_ctrl_c)
    write_fleet(make_fleet(make_host("a"), make_host("b"), make_vm(host="a")), "fleet.yaml")
    result = command("rebalance", "fleet.yaml", "--goal", "consolidate", "--host", "a", "--json")
    assert (result.json["status"], result.json["moves"]) == ("interrupted", 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
