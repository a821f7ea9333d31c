import csv
import io
from pathlib import Path

import pytest

from support.api_requests import build_host_entry, build_vm_entry, post_fleet

MARCH = ("--start", "2020-03")


@pytest.fixture
def billing(command, serve, sqlite_url, monkeypatch):
    server = serve(sqlite_url)
    post_fleet(server.client, hosts=[build_host_entry()])
    seen = build_vm_entry("[red]web", 3, host="h1", effective_at="2020-03-31T14:00:00Z")
    assert server.client.post("/v1/observations", json={"vms": [seen]}).is_success
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)
    return lambda *args: command("billing", *args, "--server", server.url)


def test_billing_reports_reconciles_and_closes_month(billing):
    report = billing(*MARCH, "--json").json
    assert (report["tenants"]["acme"]["vcpu_hours"], report["closed"]) == (30, False)
    assert billing(*MARCH, "--zone", "Europe/Paris", "--json").json["total"]["vcpu_hours"] == 24

    shown = billing(*MARCH, "--vms", "--core-hour-cost", "0.5", "--html", "march.html")
    assert shown.status == 0
    assert "[red]web" in shown.out and "cost more than they earn: 3 vCPU" in shown.out
    assert "<svg" in Path("march.html").read_text()
    (row,) = csv.DictReader(io.StringIO(billing(*MARCH, "--csv", "--table", "vms").out))
    assert (row["Core-hours"], row["Unobserved hours"]) == ("20.0", "10.0")
    assert max(map(len, billing(*MARCH, "--csv", "tenants.csv").out.splitlines())) <= 120
    assert "Forced idle hours" in Path("tenants.csv").read_text()

    Path("bill.csv").write_text("VM;Hours\n[red]web;10,0\n")
    assert billing("reconcile", "bill.csv", *MARCH).status == 0
    Path("bill.csv").write_text("VM;Hours\n[red]web;12,5\n")
    wrong = billing("reconcile", "bill.csv", *MARCH)
    assert wrong.status == 1 and "billed for 12.50 h, ran for 10.00 h" in wrong.out

    refused = billing("--start", "03/04")
    assert refused.status == 2 and "start '03/04' is ambiguous" in refused.err
    closed = billing("close", *MARCH, "--json").json
    assert billing("periods", "--json").json == {"periods": [closed]}
    assert billing(*MARCH, "--json").json["closed"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["close", *MARCH, "--tenant", "acme"], "`billing close` does not take --tenant"),
        (["close"], "name the period to close"),
        (["reconcile"], "either the file of what was billed, or --nova"),
        (["report", "bill.csv"], "does not take a file"),
    ],
)
def test_billing_rejects_options_of_other_actions(command, args, message):
    result = command("billing", *args)
    assert result.status == 2 and message in result.err
