from pathlib import Path

import pytest

from corepair.formats.fleet_file import read_fleet, write_fleet
from corepair.formats.trace import read_trace
from corepair.placement.checker import check_fleet
from corepair.placement.model import Fleet
from corepair.solver.analysis.replay import replay_trace
from support.fleets import make_fleet, make_host
from support.prerequisites import get_shared_path

HEADER = "start,end,name,tenant,vcpus,memory_mb,boundary\n"


@pytest.fixture
def play(command):
    def run_replay(rows, *options, on=None, header=HEADER):
        write_fleet(on or make_fleet(make_host(cores=1)), "fleet.json")
        Path("trace.csv").write_text(header + rows)
        return command("replay", "trace.csv", "--fleet", "fleet.json", *options)

    return run_replay


def test_replay_ends_vms_before_starts_and_preserves_row_order(play):
    result = play("10,,late,t,2,1,vm\n0,10,early,t,2,1,vm\n5,,between,t,1,1,vm\n", "--json")
    assert (result.status, result.json["placements"]) == (1, ["h", "h", None])
    assert result.json["vcpus_at_first_refusal"] == 2
    assert result.json["first_refusal"]["reason"] == "0 of 1 hosts fit: 1 lacks cores"


def test_stop_at_refusal_skips_remaining_requests(play):
    result = play("0,1,a,t,2,1,vm\n0,,b,t,1,1,vm\n2,,c,t,1,1,vm\n", "--json", "--stop-at-refusal")
    assert (result.json["placements"], result.json["played"]) == (["h", None, None], 2)


def test_replay_baselines_do_not_pair(play):
    rows = "".join(f"0,,v{n},t,1,1,tenant\n" for n in range(3))
    result = play(rows, "--json").json
    assert result["vcpus_at_first_refusal"] == 2
    assert {entry["vcpus_at_first_refusal"] for entry in result["baselines"]} == {1}
    assert "2.00x" in play(rows).out


def test_tenant_tier_raises_boundary_in_trace(play):
    raised = Fleet(hosts={"h": make_host(cores=1)}, tenants={"t": "vm"})
    rows = "0,,a,t,1,1,host\n0,,b,t,1,1,host\n"
    assert (play(rows).status, play(rows, on=raised).status) == (0, 1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,1,a,t,1,1,vm\n2,3,a,t,1,1,vm\n", 'line 3: the name "a" is also on line 2'),
        ("5,1,a,t,1,1,vm\n", "line 2: a ends before it starts"),
        ("0,1,a,t,-1,1,vm\n", "line 2: vcpus must be from 1"),
        ("0,1,a,t,1,,vm\n", "line 2: memory_mb is empty"),
        ("nan,1,a,t,1,1,vm\n", "line 2: start must be a number"),
        ("0,1,a,t,1,1,vn\n", "line 2: boundary must be"),
    ],
)
def test_invalid_trace_row_is_reported_with_location(play, rows, message):
    result = play(rows)
    assert result.status == 2
    assert f"trace.csv: {message}" in result.err


def test_misspelled_boundary_column_is_rejected(play):
    result = play("", header=HEADER.replace("boundary", "boundry"))
    assert 'unknown column "boundry"; did you mean "boundary"?' in result.err


def test_azure_trace_reaches_26000_vcpus_before_first_rejection():
    empty = read_fleet(get_shared_path("data/fleets/empty-500.json"))
    arrivals = read_trace(get_shared_path("data/traces/azure-2017.csv.gz"))
    result = replay_trace(empty, arrivals, stop_at_rejection=True)
    now = arrivals[result.first_rejection.row_index].start
    running = {
        arrival.vm.name: (arrival.vm, name)
        for arrival, name in zip(arrivals, result.placements, strict=True)
        if name is not None and arrival.end > now
    }
    final = Fleet(empty.hosts, {name: entry for name, (entry, _) in running.items()})
    assert check_fleet(final.with_placements({name: on for name, (_, on) in running.items()})) == []
    assert (
        sum(entry.vcpus for entry in final.vms.values()) == result.first_rejection.vcpus >= 26_000
    )
