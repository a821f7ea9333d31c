import pytest

from corepair.control.settings import OpenStackSettings
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_status_and_code,
    place_vm,
    post_fleet,
    post_vm,
)


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"tenant_quota_vcpus": 4, "tenant_quota_memory_mb": 8192})


@pytest.fixture
def tenant(api, client_as):
    post_fleet(api, hosts=[build_host_entry("h1", 16)])
    return client_as("tenant", tenant="acme")


def list_vm_names(api):
    return sorted(vm["name"] for vm in api.get("/v1/vms").json()["items"])


def test_tenant_cannot_reserve_the_fleet(api, tenant):
    place_vm(api, "operators", 8)
    place_vm(tenant, "a", 3)
    assert get_status_and_code(post_vm(tenant, "b", 2)) == (409, "over_quota")
    assert get_status_and_code(post_vm(tenant, "b", 1, memory_mb=8192)) == (409, "over_quota")
    batch = {"vms": [build_vm_entry("b", 1), build_vm_entry("c", 1)]}
    assert get_status_and_code(tenant.post("/v1/batches", json=batch)) == (409, "over_quota")
    assert list_vm_names(api) == ["a", "operators"]
    assert tenant.delete("/v1/vms/a").status_code == 204
    place_vm(tenant, "b", 4)


def post_batch(client, vm_count, vcpus=1, **keys):
    vms = [build_vm_entry(f"v{index}", vcpus, memory_mb=1, **keys) for index in range(vm_count)]
    return client.post("/v1/batches", json={"vms": vms})


def get_error_body(response):
    return response.json() | {"request_id": None}


@pytest.mark.parametrize(
    ("vm_count", "vcpus", "expected_code"), [(90, 2, "over_quota"), (4, 1, "no_host_fits")]
)
def test_refused_batch_gets_the_same_error_whatever_the_host_count(
    api, client_as, vm_count, vcpus, expected_code
):
    tenant, errors = client_as("tenant", tenant="acme"), []
    for index in range(3):
        post_fleet(api, hosts=[build_host_entry(f"h{index}", cores=1, threads_per_core=1)])
        errors.append(get_error_body(post_batch(tenant, vm_count, vcpus)))
    assert errors == [errors[0]] * 3
    assert errors[0]["code"] == expected_code and "vm" not in errors[0]
    assert "vm" in post_batch(api, vm_count, vcpus).json()


def test_vm_over_quota_gets_the_same_error_whether_or_not_it_fits(tenant):
    assert {get_status_and_code(post_vm(tenant, "a", vcpus)) for vcpus in (8, 1000)} == {
        (409, "over_quota")
    }


@pytest.mark.parametrize("host_count", [11, 20])
def test_anti_affinity_group_reaches_its_quota_before_the_host_count(
    api, client_as, service, host_count
):
    service.settings = service.settings.model_copy(update={"tenant_quota_vcpus": 256})
    post_fleet(api, hosts=[build_host_entry(count=host_count)])
    api.put("/v1/groups/web", json={"policy": "anti-affinity", "tenant": "acme"})
    tenant = client_as("tenant", tenant="acme")
    assert get_status_and_code(post_batch(tenant, 15, group="web")) == (409, "over_quota")
    assert post_batch(tenant, 10, group="web").status_code == 201
    assert get_status_and_code(post_vm(tenant, "extra", group="web")) == (409, "over_quota")
    place_vm(tenant, "ungrouped")


def test_tenant_over_its_quota_may_repeat_a_request(api, tenant):
    place_vm(tenant, "a", 2)
    place_vm(tenant, "b", 2)
    assert api.post("/v1/vms/a/resize", json={"vcpus": 8, "memory_mb": 1024}).is_success
    assert post_vm(tenant, "b", 2).status_code == 200


@pytest.mark.parametrize("area_settings", [[OpenStackSettings(openstack_cloud="production")]])
def test_with_a_cloud_only_nova_places_for_a_tenant(api, tenant):
    assert get_status_and_code(post_vm(tenant, "a")) == (403, "forbidden")
    assert list_vm_names(api) == []
