import json

import pytest

from corepair.cli.main import main

FLEET = """
hosts:
  - {name: a, count: 2, cores: 4, memory_mb: 16384, boundary: vm, rack: r1}
vms:
  - {name: web, tenant: acme, vcpus: 3, memory_mb: 4096, host: a-1}
"""


@pytest.fixture
def whatif(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fleet.yaml").write_text(FLEET)

    def run_whatif(args):
        question, *options = args.split()
        status = main(["whatif", question, "fleet.yaml", *options])
        return status, *capsys.readouterr()

    return run_whatif


def test_fit_prints_count(whatif):
    status, out, _ = whatif("fit --vcpus 1 --memory-mb 1024 --boundary tenant --json")
    assert (status, json.loads(out)["fits"], json.loads(out)["runs_out"]) == (0, 12, "cores")
    assert "VMs that fit now: 6" in whatif("fit --vcpus 1 --memory-mb 1024")[1]


def test_fit_mix_from_option_equals_mix_from_file(whatif, tmp_path):
    (tmp_path / "mix.yaml").write_text(
        "vms: [{count: 2, vcpus: 1, memory_mb: 512}, {vcpus: 2, memory_mb: 512, boundary: vm}]"
    )
    typed = whatif("fit --mix 2x1:512,2:512:vm --boundary tenant --json")
    assert json.loads(typed[1])["fits"] == 3
    assert whatif("fit --mix mix.yaml --boundary tenant --json") == typed


def test_throughput_is_reported_per_host(whatif):
    hosts = json.loads(whatif("throughput --workload compute --json")[1])["hosts"]
    assert {name: host_result["throughput"] for name, host_result in hosts.items()} == {
        "a-1": 3,
        "a-2": 0,
    }


def test_failure_without_failover_capacity_exits_with_1(whatif):
    assert whatif("failure")[0] == 0
    status, out, _ = whatif("failure --racks --csv --table left-over")
    assert (status, out.splitlines()[1][:13]) == (1, "r1,web,3,4096")


def test_scenarios_write_html_with_charts(whatif, tmp_path):
    (tmp_path / "s.yaml").write_text("scenarios: [{name: fewer, changes: [{remove_hosts: a-1}]}]")
    status, out, _ = whatif("scenarios s.yaml --html report.html")
    assert (status, "fewer" in out) == (0, True)
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "fleet.yaml").read_text() == FLEET


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("fit --vcpus 1", "--vcpus and --memory-mb"),
        ("fit --vcpus 0 --memory-mb 1", "vcpus must be from 1"),
        ("fit --mix 2x1", "no list like"),
        ("fit --vcpus 1 --memory-mb 1 --group db", 'unknown group "db"'),
        ("failure --hosts 0", "hosts that fail must be from 1"),
        ("grow", "give the growth"),
        ("throughput --utilization 50", "utilization must be from 0 to 1"),
        ("compare --price-per-host nan", "price per host must be"),
        ("scenarios fleet.yaml", 'fleet.yaml: unknown key "hosts"'),
    ],
)
def test_invalid_query_is_rejected_with_cause(whatif, args, message):
    status, out, err = whatif(args)
    assert (status, out) == (2, "")
    assert message in err


def test_fit_rebalances_by_default_only_for_terminal_output(whatif):
    fit = "fit --vcpus 1 --memory-mb 1024"
    assert "After rebalancing: 6" in whatif(fit)[1]
    assert "After rebalancing" not in whatif(f"{fit} --no-rebalance")[1]
    assert json.loads(whatif(f"{fit} --json")[1])["after_rebalancing"] is None
    assert json.loads(whatif(f"{fit} --json --rebalance")[1])["after_rebalancing"]["fits"] == 6
