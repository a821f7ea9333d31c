"""Large bodies get the same responses as small ones, and the documented maxima are accepted."""

import json

import pytest

from corepair.api.limits import LARGE_JSON_BYTES
from support.api_requests import build_host_entry, build_vm_entry, get_status_and_code, post_fleet

JSON_HEADERS = {"Content-Type": "application/json"}


def test_padding_does_not_change_response(api):
    post_fleet(api, hosts=[build_host_entry()])
    for index, encoding in enumerate(("utf-8", "utf-8-sig", "utf-16")):
        body = (json.dumps(build_vm_entry(f"v{index}")) + " " * LARGE_JSON_BYTES).encode(encoding)
        assert api.post("/v1/vms", content=body, headers=JSON_HEADERS).status_code == 201
    for body in (b"{", b'{"a" 1}', b"[" * 50_000, b'"\xff"', b"1" * 5000, b"[1e999]"):
        small, large = (
            get_status_and_code(api.post("/v1/vms", content=body + padding, headers=JSON_HEADERS))
            for padding in (b"", b" " * LARGE_JSON_BYTES)
        )
        assert small == large


def test_large_fleet_file_is_refused_at_its_first_invalid_entry(api):
    vms = [build_vm_entry(f"v{index}", group=list(range(900))) for index in range(30)]
    response = api.post("/v1/fleet", content=json.dumps({"vms": vms}) + "not parsed")
    assert 'vms[0]: unknown group "0"' in response.json()["detail"]


@pytest.mark.parametrize("path", ["/v1/observations", "/v1/batches", "/v1/openstack/decisions"])
def test_largest_documented_requests_are_within_the_value_limits(api, path):
    vm = build_vm_entry("v", boundary="vm", group=["a", "b"], zone="z", traits=list("abcde"))
    vm |= dict.fromkeys(("movable", "dedicated", "paired", "emulator_thread"), False)
    vm |= {"utilization": 0.5, "id": "i", "host": "h", "state": "running", "effective_at": None}
    hosts = [f"compute-{index}.example.org" for index in range(10_000)]
    body = {
        "/v1/observations": {"vms": [vm] * 10_000},
        "/v1/batches": {"vms": [vm] * 1000},
        "/v1/openstack/decisions": {"candidates": {"cell1": hosts}, "avoid": hosts},
    }[path]
    # Validation rejects this key, and it runs only after the limits have passed.
    assert get_status_and_code(api.post(path, json=body | {"server": 0}))[1] == "invalid_request"
