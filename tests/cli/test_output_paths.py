import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "fleet.yaml": "hosts: [{name: a, cores: 4, memory_mb: 8192, boundary: vm}]\n"
    "vms: [{name: web, tenant: acme, vcpus: 1, memory_mb: 1024}]",
    "mix.yaml": "vms: [{vcpus: 1, memory_mb: 1024}]",
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("whatif compare fleet.yaml --html ./fleet.yaml", "would overwrite"),
        ("whatif fit fleet.yaml --mix mix.yaml --csv mix.yaml", "would overwrite"),
        ("whatif compare fleet.yaml --html a --csv ./a", "the same destination"),
        ("whatif compare fleet.yaml --csv a --html nowhere/b", "no directory nowhere"),
        ("place fleet.yaml --output -", "/dev/stdout"),
        ("rebalance fleet.yaml --goal pair --output .", "is a directory"),
        ("check fleet.yaml --server unused", "not both"),
    ],
)
def test_invalid_output_path_writes_nothing(command, args, message):
    result = command(*args.split())
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert {path.name: path.read_text() for path in Path().iterdir()} == FILES


def test_rebalance_reports_output_file_and_unplaced_vms(command):
    out = command("rebalance", "fleet.yaml", "--goal", "pair", "--output", "fleet.yaml").out
    assert "Left out: 1 VM with no host" in out
    assert "Wrote fleet.yaml" in out


def test_full_disk_is_reported_as_error(tmp_path):
    args = [sys.executable, "-m", "corepair.cli", "check", tmp_path / "fleet.yaml", "--json"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(args, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "cannot write" in done.stderr
