"""Parsing, help and exit statuses that all commands share."""

import os
import subprocess
import sys

import pytest

from corepair import __version__
from corepair.cli.client import OperatorClient
from corepair.cli.command_table import COMMANDS


@pytest.fixture
def requests(monkeypatch):
    """Records each request's URL and path, and answers with an empty list."""
    recorded = []

    def record_request(client, method, path, body=None, **options):
        recorded.append(client._client.url + path)
        return {"items": [], "next": None}

    monkeypatch.setattr(OperatorClient, "request_json", record_request)
    return recorded


def list_imported_modules(*args):
    script = (
        "import sys; from corepair.cli.main import main\n"
        "try: main(sys.argv[1:])\n"
        "finally: print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, check=True)
    return set(process.stderr.decode().split())


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("option", ["-h", "--help"])
def test_every_command_prints_help(command, name, option):
    result = command(name, option)
    assert (result.status, result.out[:15].lower()) == (0, "usage: corepair")


def test_missing_command_lists_commands_and_exits_with_2(command):
    result = command()
    assert result.status == 2
    assert all(name in result.err for name in COMMANDS)


def test_version_option_prints_version(command):
    result = command("--version")
    assert (result.status, result.out) == (0, f"corepair {__version__}\n")


def test_help_imports_no_command_module_or_large_library():
    modules = list_imported_modules("--help")
    assert "click" in modules
    assert not modules & {
        "numpy",
        "rich",
        "requests",
        "fastapi",
        "ortools",
        "corepair.cli.commands",
    }


def test_agent_command_does_not_import_click():
    modules = list_imported_modules("agent", "--help")
    assert "corepair.agents.node.main" in modules
    assert "click" not in modules


@pytest.mark.parametrize(
    "line",
    [
        "plans --server http://127.0.0.1:1 --json",
        "plans --server http://127.0.0.1:1 --json list",
        "plans list --server http://127.0.0.1:1 --json",
        "plans --json list --server http://127.0.0.1:1",
        "plans --server http://127.0.0.1:2 list --json --server http://127.0.0.1:1",
    ],
)
def test_service_options_apply_before_or_after_action(command, requests, line):
    result = command(*line.split())
    assert (result.status, result.json) == (0, {"items": []})
    assert requests == ["http://127.0.0.1:1/v1/plans"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hots", "Did you mean 'hosts'?"),
        ("hosts activat h", "Did you mean 'activate'?"),
        ("fleet load f --dryrun", "Did you mean '--dry-run'?"),
        ("tiers change gold --description --preview", "'--description' requires an argument"),
        ("tenants set acme --tier vm --default-tier", "mutually exclusive"),
        ("openstack disown rack-1 --all", "mutually exclusive"),
        ("openstack disown", "name an aggregate, or pass --all"),
        ("whatif failure f -k 2 --racks", "mutually exclusive"),
        ("worker --periodic --concurrency 4", "mutually exclusive"),
        ("tokens issue --role admin --expires-in soon", "is not a time such as 45s"),
        ("check a.yaml b.yaml", "name one fleet file, not 2"),
        ("-- agent", "agent must be the first argument"),
    ],
)
def test_invalid_command_line_exits_with_2_and_sends_nothing(
    command, requests, monkeypatch, line, message
):
    monkeypatch.setenv("COREPAIR_SERVER", "http://127.0.0.1:1")
    result = command(*line.split())
    assert (result.status, result.out, requests) == (2, "", [])
    assert message in result.err


def test_interrupt_exits_with_130_and_prints_nothing(command, monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(OperatorClient, "request_json", raise_interrupt)
    result = command("jobs", "--server", "http://127.0.0.1:1")
    assert (result.status, result.out, result.err) == (130, "", "")


def test_closed_pipe_exits_with_141_and_prints_nothing(tmp_path):
    (path := tmp_path / "fleet.yaml").write_text("hosts: []")
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    args = [sys.executable, "-m", "corepair.cli", "check", path, "--json"]
    with os.fdopen(write_fd, "wb") as pipe:
        process = subprocess.run(args, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (141, b"")
