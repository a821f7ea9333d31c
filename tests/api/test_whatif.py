import json
from dataclasses import fields

import pytest

from corepair.api.routes import whatif
from corepair.cli.main import main
from corepair.control.state.records import replace
from corepair.reports.whatif.queries import QUERY_TYPES
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.job_fixtures import run_queued_jobs

SMALL = {"vcpus": 1, "memory_mb": 1024}


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


def run_whatif_job(api, service, question, body, **query):
    started = api.post(f"/v1/whatif/{question}", json=body)
    assert started.status_code == 202, started.text
    assert api.get(started.headers["location"]).status_code == 202
    run_queued_jobs(service)
    return api.get(started.headers["location"], params=query)


def test_fit_is_synchronous_read_only_and_matches_placements(api, service):
    post_fleet(
        api,
        hosts=[build_host_entry(), build_host_entry("h2", 2)],
        tenants=[{"name": "acme", "tier": "tenant"}],
    )
    place_vm(api, "first")
    before = api.get("/v1/fleet").json(), service.store.cache.revision
    response = api.post("/v1/whatif/fit", json={"vms": [SMALL | {"tenant": "acme"}]}).json()
    assert (api.get("/v1/fleet").json(), service.store.cache.revision) == before
    assert response["fits"] == 11
    assert [post_vm(api, f"v{n}").status_code for n in range(12)] == [201] * 11 + [409]


def test_fit_excludes_unadopted_and_silent_hosts(api, service):
    post_fleet(
        api, hosts=[build_host_entry(), build_host_entry("foreign"), build_host_entry("silent")]
    )
    with service.store.open_transaction("test") as change:
        change.put_host(replace(change.cache.hosts["foreign"], adopted=False))
        change.put_host(replace(change.cache.hosts["silent"], agent="silent"))
    synchronous_result = api.post("/v1/whatif/fit", json={"vms": [SMALL]}).json()
    job_result = run_whatif_job(api, service, "fit", {"vms": [SMALL], "rebalance": True}).json()
    for response in (synchronous_result, job_result):
        assert response["fits"] == 4
        assert response["limits"] == {"cores": 1, "not_adopted": 1, "unobserved": 1}


def test_posted_fleet_replaces_live_fleet(api, service):
    document = {"hosts": [build_host_entry()], "vms": [build_vm_entry(vcpus=2, host="h1")]}
    for posted in (
        document,
        json.dumps(document),
        "hosts: [{name: h1, cores: 3, memory_mb: 4096, boundary: vm}]",
    ):
        assert (
            run_whatif_job(api, service, "fit", {"vms": [SMALL], "fleet": posted}).json()["fits"]
            == 3
        )
    assert api.get("/v1/hosts").json()["items"] == []


def test_report_renders_as_csv_and_html_with_csp(api, service):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry(host="h1")])
    sheet = run_whatif_job(api, service, "compare", {}, format="csv")
    assert sheet.text.splitlines()[2].startswith("SMT off (SCAv1),1,0,4,")
    page = run_whatif_job(api, service, "failure", {}, format="html")
    assert "does not survive" in page.text
    assert "style-src 'sha256-" in page.headers["content-security-policy"]


def test_invalid_parameters_and_fleet_errors_name_cause(api, service):
    assert get_status_and_code(api.post("/v1/whatif/grow", json={})) == (422, "invalid_request")
    assert "vcpus" in api.post("/v1/whatif/fit", json={"vms": [{"vcpu": 1}]}).json()["detail"]
    refused = run_whatif_job(api, service, "modes", {"fleet": {"hots": []}})
    assert get_status_and_code(refused) == (422, "no_report")
    assert 'did you mean "hosts"' in refused.json()["detail"]


def test_tenant_is_forbidden_and_other_job_kinds_are_not_found(api, client_as):
    tenant = client_as("tenant", tenant="acme")
    assert get_status_and_code(tenant.post("/v1/whatif/fit", json={"vms": [SMALL]})) == (
        403,
        "forbidden",
    )
    job = api.post("/v1/packings", json={}).json()
    assert get_status_and_code(api.get(f"/v1/whatif/reports/{job['id']}")) == (404, "not_found")


@pytest.mark.parametrize("name", QUERY_TYPES)
def test_request_model_has_every_analysis_parameter(name):
    expected_keys = {"fleet", *(field.name for field in fields(QUERY_TYPES[name]))}
    assert whatif.REQUEST_MODELS[name].model_fields.keys() == expected_keys


def test_command_output_is_identical_for_server_and_file(
    serve, sqlite_url, tmp_path, monkeypatch, capsys
):
    document = {
        "hosts": [build_host_entry(), build_host_entry("h2")],
        "vms": [build_vm_entry(vcpus=3, host="h1")],
    }
    (path := tmp_path / "fleet.json").write_text(json.dumps(document))
    server = serve(sqlite_url)
    post_fleet(server.client, **document)
    monkeypatch.setenv("COREPAIR_TOKEN", server.token)
    for question, *options in (["fit", "--vcpus", "1", "--memory-mb", "9"], ["failure", "-k", "2"]):
        local = main(["whatif", question, str(path), *options, "--json"]), capsys.readouterr()
        status = main(["whatif", question, "--server", server.url, *options, "--json"])
        assert (status, capsys.readouterr()) == local
    waited = server.client.post("/v1/whatif/throughput?wait=30", json={})
    assert waited.json()["throughput"] == 3
