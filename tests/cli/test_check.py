from pathlib import Path

import pytest

from corepair.formats.fleet_file import write_fleet
from support.fleets import make_fleet, make_host, make_vm
from support.prerequisites import get_shared_path


def test_check_with_violations_lists_them_and_exits_with_1(command):
    write_fleet(
        make_fleet(make_host(boundary="host"), make_vm(host="h"), make_vm("waiting")), "fleet.yaml"
    )
    result = command("check", "fleet.yaml", "--json")
    assert (result.status, result.json["stranded_threads"], result.json["unplaced"]) == (
        1,
        1,
        ["waiting"],
    )
    assert [(violation["rule"], violation["vms"]) for violation in result.json["violations"]] == [
        ("isolation", ["v"])
    ]
    assert (
        "h does not serve v: it cannot keep the vm boundary" in command("check", "fleet.yaml").out
    )


def test_check_counts_stranded_threads_of_reference_fleet(command):
    result = command("check", get_shared_path("data/fleets/spread-cpu-bound.json"), "--json")
    assert (result.status, result.json["stranded_threads"]) == (0, 1524)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.yaml"], "absent.yaml: No such file"),
        (["."], "Is a directory"),
        (["bad.yaml"], 'bad.yaml: unknown key "vm"'),
        (["good.json", "--host", "x"], 'unknown host "x"'),
        ([], "name a fleet file"),
    ],
)
def test_check_with_invalid_input_exits_with_2(command, args, message):
    Path("bad.yaml").write_text("vm: []")
    write_fleet(make_fleet(make_host()), "good.json")
    result = command("check", *args)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
