import csv
import gzip
import io
import multiprocessing

import pytest

from corepair.control.billing import report_pool
from support.api_requests import get_status_and_code
from support.billing_driver import build_sample
from support.servers import wait_until

REPORT = "/v1/reports/billing"
DAY = {"start": "2026-03-01", "end": "2026-03-02"}


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def day(billing_driver):
    for index in range(4):
        billing_driver.start_vm(f"web-{index}")
    billing_driver.start_vm("=1+1", 2, "<b>zeta</b>")
    slow = [build_sample(f"web-{n}", 0, 24, cpu=6, wait=0 if n else 6, idle=0) for n in range(4)]
    billing_driver.set_clock(30).send_samples(*slow)
    return billing_driver


def test_report_returns_tenant_hours_and_decimal_strings(day):
    acme = day.call_api("GET", REPORT, **DAY)["tenants"]["acme"]
    assert (acme["vcpu_hours"], acme["core_hours"]) == (96, 96)
    assert (acme["charged"], acme["due"]) == ("2.880000", "2.88")


def test_report_without_dates_covers_current_month(day):
    report = day.call_api("GET", REPORT)
    assert (report["start"], report["end"]) == ("2026-03-01T00:00:00Z", "2026-04-01T00:00:00Z")
    assert report["total"]["hours"] == 5 * 30


def test_report_accepts_maximum_period(day):
    assert (
        day.call_api("GET", REPORT, start="1970-01-01", end="9999-12-31")["total"]["hours"] == 150
    )


@pytest.mark.parametrize("format", ["json", "html", "csv"])
def test_tenant_report_omits_hosts_other_tenants_and_costs(day, client_as, format):
    day.call_api("POST", "/v1/billing/periods", DAY)
    day.observe_vm("late", 3, tenant="<b>zeta</b>")
    query = DAY | {"format": format, "vms": True, "core_hour_cost": "7", "table": "outliers"}
    assert "cmp-1" in day.api.get(REPORT, params=query).text
    text = client_as("tenant", tenant="acme").get(REPORT, params=query).text
    assert "web-0" in text
    assert not [secret for secret in ("cmp-", "zeta", "672.0") if secret in text]


def test_tenant_report_matches_operator_figures(day, client_as):
    own = client_as("tenant", tenant="acme").get(REPORT).json()["tenants"]
    hidden = {"earned_per_core_hour": None}
    assert own == {"acme": day.call_api("GET", REPORT)["tenants"]["acme"] | hidden}


def test_operator_billing_routes_reject_other_roles(day, client_as):
    tenant = client_as("tenant", tenant="acme")
    for response in (
        tenant.get(REPORT, params={"tenant": "other"}),
        tenant.post(REPORT + "/reconciliation", content="vm,hours\n"),
        tenant.get(REPORT + "/reconciliation/nova"),
        tenant.post("/v1/billing/periods", json=DAY),
        client_as("reader").post("/v1/billing/periods", json=DAY),
    ):
        assert get_status_and_code(response) == (403, "forbidden")


def test_report_escapes_names_in_csv_and_html(day):
    table = day.api.get(REPORT, params=DAY | {"format": "csv", "table": "vms"})
    rows = list(csv.DictReader(io.StringIO(table.text)))
    assert (rows[0]["VM"], rows[0]["Charged"], rows[0]["CPU hours"]) == ("'=1+1", "1.440000", "")
    page = day.api.get(REPORT, params=DAY | {"format": "html"})
    assert "&lt;b&gt;zeta" in page.text and "<b>zeta" not in page.text
    assert "default-src 'none'" in page.headers["content-security-policy"]


def test_ambiguous_date_error_names_parameter(api):
    response = api.get(REPORT, params={"start": "2026-01-01", "end": "03/04"})
    assert get_status_and_code(response) == (422, "invalid_request")
    assert response.json()["detail"].startswith("end '03/04' is ambiguous")


def test_close_period_is_idempotent_and_audited(day):
    def close_period(**body):
        return day.api.post("/v1/billing/periods", json=body)

    assert get_status_and_code(close_period(start="2026-03-01")) == (422, "invalid_request")
    assert get_status_and_code(close_period(start="2026-03")) == (409, "period_not_over")
    first, again = close_period(**DAY), close_period(**DAY)
    assert (first.status_code, again.status_code, again.json()) == (201, 200, first.json())
    assert day.call_api("GET", "/v1/billing/periods")["items"] == [first.json()]
    assert len(day.call_api("GET", "/v1/audit", action="period.close")["items"]) == 1


def test_large_report_child_process_is_replaced_when_killed(day, monkeypatch):
    before, others = day.call_api("GET", REPORT, vms=True), set(multiprocessing.active_children())
    monkeypatch.setattr(report_pool, "MAX_INLINE_SPANS", 4)
    assert day.call_api("GET", REPORT, vms=True) == before
    (child,) = set(multiprocessing.active_children()) - others
    child.kill()
    wait_until(lambda: day.api.get(REPORT).is_success)
    no_table = day.api.get(REPORT, params={"format": "csv", "table": "nothing"})
    assert get_status_and_code(no_table) == (422, "invalid_request")
    early = day.api.post("/v1/billing/periods", json={"start": "2026-03"})
    assert get_status_and_code(early) == (409, "period_not_over")
    assert day.api.post("/v1/billing/periods", json=DAY).status_code == 201
    bill = gzip.compress(b"vm,hours\nweb-0,24")
    assert day.api.post(REPORT + "/reconciliation", params=DAY, content=bill).json()["matched"] == 1


def test_tenant_over_report_queue_limit_gets_busy(day, client_as, monkeypatch):
    monkeypatch.setattr(report_pool, "MAX_INLINE_SPANS", 2)
    monkeypatch.setattr(report_pool, "MAX_REPORTS_PER_TENANT", 0)
    assert get_status_and_code(client_as("tenant", tenant="acme").get(REPORT)) == (503, "busy")


def test_nova_reconciliation_without_cloud_returns_no_cloud(day):
    assert day.api.get(REPORT + "/reconciliation/nova").json()["code"] == "no_cloud"
