from fastapi.testclient import TestClient

from corepair.api.app import create_app
from corepair.control.service import Service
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


def get_vm_boundaries(api):
    return {vm["name"]: vm["boundary"] for vm in api.get("/v1/vms").json()["items"]}


def list_audit_entries(api, action):
    return api.get("/v1/audit", params={"action": action}).json()["items"]


def test_tenant_without_assignment_has_default_tier(api):
    tenant = api.get("/v1/tenants/anyone").json()
    assert (tenant["tier"], tenant["on_default_tier"]) == ("vm", True)
    response = api.put("/v1/tenants/anyone", json={"tier": "procss"})
    assert get_status_and_code(response) == (422, "unknown_reference")
    assert 'did you mean "process"' in response.json()["detail"]


def test_preview_matches_effect_of_update(api, service):
    post_fleet(
        api,
        hosts=[
            build_host_entry("tight", 1),
            build_host_entry("roomy", 4),
            build_host_entry("open", boundary="host"),
        ],
        tenants=[{"name": "acme", "tier": "host"}],
        vms=[build_vm_entry(name, count=2, host=name) for name in ("tight", "roomy", "open")],
    )
    preview = api.post("/v1/tenants/acme/preview", json={"tier": "vm"}).json()
    assert (preview["vms_raised"], preview["cores_added"]) == (6, 3)
    assert preview["overfull_hosts"] == ["tight"]
    assert [move["vm"] for move in preview["must_move"]] == ["open-1", "open-2", "tight-1"]
    assert set(get_vm_boundaries(api).values()) == {"host"}

    saved = api.put("/v1/tenants/acme", json={"tier": "vm"}).json()
    assert saved["effect"] == preview
    assert api.get(f"/v1/jobs/{saved['repair_job']}").status_code == 200
    assert set(get_vm_boundaries(api).values()) == {"vm"}
    assert get_cores_used(api) == {"open": 2, "roomy": 2, "tight": 2}
    assert len(api.get("/v1/vms?isolation=violated").json()["items"]) == 2
    assert_ledger_matches_fleet(service)


def test_changing_a_tier_raises_the_vms_of_its_tenants_and_their_moves(api):
    post_fleet(api, hosts=[build_host_entry("h", count=2, traits=["ssd"])])
    api.put("/v1/tiers/gold", json={"boundary": "tenant", "price": "0.10"})
    api.put("/v1/tenants/acme", json={"tier": "gold"})
    place_vm(api, "ours")
    place_vm(api, "theirs", tenant="zeta")
    api.post("/v1/vms/ours/move")
    saved = api.put("/v1/tiers/gold", json={"boundary": "vm", "traits": ["ssd"]}).json()
    assert (saved["effect"]["vms_raised"], saved["repair_job"]) == (1, None)
    migrated_vm = api.post("/v1/vms/ours/confirm").json()
    assert (migrated_vm["boundary"], migrated_vm["traits"]) == ("vm", ["ssd"])
    assert api.get("/v1/vms/theirs").json()["traits"] == []


def test_lowering_boundary_requires_explicit_flag_and_is_audited(api):
    post_fleet(api, hosts=[build_host_entry()], vms=[build_vm_entry("imported", host="h1")])
    place_vm(api, "plain")
    place_vm(api, "asked", boundary="vm")
    api.put("/v1/tenants/acme", json={"tier": "host"})
    api.post("/v1/vms/plain/resize", json={"vcpus": 2})
    kept = post_fleet(api, vms=[build_vm_entry("imported", host="h1", vcpus=2)])["boundaries_kept"]
    assert (set(get_vm_boundaries(api).values()), kept, list_audit_entries(api, "vm.lower")) == (
        {"vm"},
        1,
        [],
    )
    assert place_vm(api, "new")["boundary"] == "host"

    api.put("/v1/tenants/acme", json={"tier": "host", "lower_vms": True})
    assert get_vm_boundaries(api) == {
        "asked": "vm",
        "imported": "host",
        "new": "host",
        "plain": "host",
    }
    response = api.put("/v1/vms/asked/boundary", json={"boundary": None})
    assert get_status_and_code(response) == (409, "would_lower_boundary")
    api.put("/v1/vms/asked/boundary", json={"boundary": None, "lower": True})
    assert get_vm_boundaries(api)["asked"] == "host"
    lowered = {entry["details"]["name"] for entry in list_audit_entries(api, "vm.lower")}
    assert lowered == {"asked", "imported", "plain"}


def test_tier_upgrades_limit_requestable_boundaries(api):
    post_fleet(api, hosts=[build_host_entry(boundary="process")])
    api.put("/v1/tiers/basic", json={"boundary": "host", "upgrades": ["vm"]})
    api.put("/v1/tenants/acme", json={"tier": "basic"})
    place_vm(api, "offered", boundary="vm")
    assert get_status_and_code(post_vm(api, boundary="process")) == (409, "boundary_not_offered")


def test_retired_tier_keeps_tenants_and_rejects_new_ones(api):
    api.put("/v1/tiers/old", json={"boundary": "vm"})
    api.put("/v1/tenants/acme", json={"tier": "old"})
    assert api.delete("/v1/tiers/old").json()["retired"] is True
    assert api.put("/v1/tenants/acme", json={"tier": "old"}).status_code == 200
    assert get_status_and_code(api.put("/v1/tenants/zeta", json={"tier": "old"})) == (
        409,
        "tier_retired",
    )
    assert get_status_and_code(api.delete("/v1/tiers/vm")) == (409, "in_use")


def test_built_in_tier_accepts_price_but_not_other_boundary(api):
    assert api.put("/v1/tiers/vm", json={"boundary": "vm", "price": 0.1}).json()["price"] == "0.1"
    assert get_status_and_code(api.put("/v1/tiers/vm", json={"boundary": "host"})) == (
        422,
        "invalid_request",
    )


def test_second_tier_update_with_same_etag_is_rejected(api):
    headers = {"If-Match": api.get("/v1/tiers/vm").headers["etag"]}
    edits = [{"boundary": "vm", "price": price} for price in ("1", "2")]
    assert [api.put("/v1/tiers/vm", json=e, headers=headers).status_code for e in edits] == [
        200,
        412,
    ]


def test_tenant_chooses_among_the_tiers_offered_to_it(api, client_as):
    tenant = client_as("tenant", tenant="acme")
    api.put("/v1/tiers/open", json={"boundary": "vm", "public": True})
    api.put("/v1/tiers/secret", json={"boundary": "vm"})
    api.put("/v1/tenants/acme", json={"tier": "tenant", "offered": ["process"]})
    assert [t["name"] for t in tenant.get("/v1/tiers").json()["items"]] == [
        "open",
        "process",
        "tenant",
    ]
    responses = [tenant.put("/v1/tenants/acme", json={"tier": t}) for t in ("secret", "none", None)]
    assert len({(r.status_code, r.json()["detail"]) for r in responses}) == 1
    assert (
        get_status_and_code(
            tenant.put("/v1/tenants/acme", json={"tier": "open", "offered": ["host"]})
        )[0]
        == 403
    )
    chosen = tenant.put("/v1/tenants/acme", json={"tier": "process"}).json()
    assert (chosen["boundary"], chosen["effect"]) == ("process", None)


def test_tenant_cannot_switch_to_tier_that_lacks_its_vm_boundaries(api, client_as):
    post_fleet(api, hosts=[build_host_entry()])
    api.put("/v1/tiers/cheap", json={"boundary": "host", "upgrades": [], "public": True})
    tenant = client_as("tenant", tenant="acme")
    place_vm(tenant)
    response = tenant.put("/v1/tenants/acme", json={"tier": "cheap"})
    assert get_status_and_code(response) == (409, "boundary_not_offered")
    assert tenant.get("/v1/vms/v").json()["tier"] == "vm"
    assert tenant.put("/v1/tenants/acme", json={"tier": "cheap", "lower_vms": True}).is_success
    assert tenant.get("/v1/vms/v").json()["boundary"] == "host"


def test_stronger_default_tier_raises_vms_at_the_next_start(api, settings):
    post_fleet(
        api,
        hosts=[build_host_entry(boundary="process")],
        vms=[build_vm_entry("stated", boundary="host")],
    )
    place_vm(api, "plain")
    restarted = Service(settings.model_copy(update={"default_tier": "process"}))
    with TestClient(create_app(restarted)):
        assert get_vm_boundaries(api) == {"plain": "process", "stated": "host"}
    restarted.close()


def test_preview_moves_a_running_vm_instead_of_a_stopped_one(api):
    vms = [build_vm_entry("a", host="h", state="stopped"), build_vm_entry("b", host="h")]
    post_fleet(api, hosts=[build_host_entry("h", cores=1)], vms=vms)
    preview = api.post("/v1/tenants/acme/preview", json={"tier": "vm"}).json()
    assert [move["vm"] for move in preview["must_move"]] == ["b"]
