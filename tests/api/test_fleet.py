import pytest

from corepair.formats.fleet_file import parse_fleet, serialize_fleet
from support.api_requests import (
    assert_ledger_matches_fleet,
    build_host_entry,
    build_vm_entry,
    get_cores_used,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)
from support.fleets import generate_random_fleet

YAML = """
hosts: [{name: cmp, count: 2, cores: 4, memory_mb: 8192, boundary: vm, cpu_ratio: 1.1}]
tenants: [{name: acme, tier: tenant}]
vms:
  - {name: "no", tenant: acme, vcpus: 1, memory_mb: 512, host: cmp-1, boundary: host}
  - {name: loose, tenant: zeta, vcpus: 1, memory_mb: 512, boundary: host}
"""


def test_import_keeps_explicit_boundary_unless_assigned_tier_is_stronger(api):
    assert api.post("/v1/fleet", content=YAML).json()["hosts"]["added"] == 2
    vms = {vm["name"]: (vm["boundary"], vm["state"]) for vm in api.get("/v1/vms").json()["items"]}
    assert vms == {"no": ("tenant", "running"), "loose": ("host", "unplaced")}
    assert api.get("/v1/hosts/cmp-1").json()["cpu_ratio"] == "1.1"


@pytest.mark.parametrize("tier", ["host", "tenant", "process"])
def test_import_without_boundary_uses_stored_tenant_tier(api, tier):
    api.put("/v1/tenants/acme", json={"tier": tier})
    post_fleet(api, vms=[build_vm_entry("v", count=2), build_vm_entry("other", tenant="zeta")])
    vms = api.get("/v1/vms").json()["items"]
    assert [(vm["boundary"], vm["asked_boundary"]) for vm in vms] == [
        (boundary, None) for boundary in ("vm", tier, tier)
    ]


@pytest.mark.parametrize("seed", range(3))
def test_export_equals_imported_fleet(api, service, seed):
    fleet = generate_random_fleet(seed, hosts=8, vms=300, placed=0.8, legal=False)
    post_fleet(api, **serialize_fleet(fleet))
    assert parse_fleet(api.get("/v1/fleet").content, "export") == fleet
    assert_ledger_matches_fleet(service)


def test_importing_an_export_changes_nothing(api):
    api.post("/v1/fleet", content=YAML)
    place_vm(api, "web", hold=True)
    place_vm(api, "web", tenant="zeta")
    api.post("/v1/vms/no/move")
    api.put("/v1/hosts/cmp-2/maintenance")
    result = post_fleet(api, **api.get("/v1/fleet").json())
    for kind in ("tenants", "hosts", "vms"):
        assert (result[kind]["added"], result[kind]["updated"]) == (0, 0)


def test_import_updates_and_never_deletes_or_unplaces(api):
    post_fleet(
        api,
        hosts=[build_host_entry("a"), build_host_entry("b")],
        vms=[build_vm_entry("x", host="a"), build_vm_entry("y")],
    )
    assert post_vm(api, "y", candidates=["b"]).status_code == 201
    result = post_fleet(api, hosts=[build_host_entry("a", 8)], vms=[build_vm_entry("y", 4)])
    assert (result["hosts"]["updated"], result["vms"]["updated"]) == (1, 1)
    assert get_cores_used(api) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("vms", "expected_detail"),
    [
        ([build_vm_entry(host="nowhere")], 'vms[0]: unknown host "nowhere"'),
        ([build_vm_entry(), build_vm_entry()], "used twice"),
        ([build_vm_entry(boundry="vm")], 'did you mean "boundary"'),
        (
            [build_vm_entry("first"), build_vm_entry("old", tenant="zeta")],
            "came from an earlier file",
        ),
    ],
)
def test_invalid_import_reports_cause_and_stores_nothing(api, vms, expected_detail):
    post_fleet(api, vms=[build_vm_entry("old")])
    before = api.get("/v1/fleet").json()
    tenants = [{"name": "acme", "tier": "process"}]
    response = api.post(
        "/v1/fleet", json={"hosts": [build_host_entry()], "tenants": tenants, "vms": vms}
    )
    assert get_status_and_code(response)[0] in (409, 422)
    assert expected_detail in response.json()["detail"]
    assert api.get("/v1/fleet").json() == before


def test_summary_and_metrics_count_fleet(api):
    post_fleet(
        api,
        hosts=[build_host_entry()],
        vms=[build_vm_entry(vcpus=3, host="h1"), build_vm_entry("waiting")],
    )
    summary = api.get("/v1/fleet/summary").json()
    assert (summary["cores_used"], summary["stranded_threads"], summary["vms"]["unplaced"]) == (
        2,
        1,
        1,
    )
    metrics = api.get("/metrics").text
    assert 'corepair_vm_isolation{status="unobserved"} 1.0' in metrics
    assert "corepair_stranded_threads 1.0" in metrics
