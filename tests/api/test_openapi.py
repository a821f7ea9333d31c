"""The OpenAPI document, and schemathesis against a real server on PostgreSQL."""

import subprocess
import sys
from pathlib import Path

import pytest

from corepair.api.app import get_api_routes
from corepair.api.openapi import build_openapi_document
from corepair.control.errors import ERROR_CODES
from support.api_requests import build_host_entry, build_vm_entry, post_fleet
from support.prerequisites import REPOSITORY

# A schema cannot express references or cross-field rules, so such bodies get 422.
# test_roles.py calls every route without a token.
CONFIGURATION = """
[checks]
ignored_auth.enabled = false
negative_data_rejection.expected-statuses = ["4xx"]
positive_data_acceptance.expected-statuses = ["2xx", "401", "404", "409", "412", "422"]

[parameters]
"path.name" = {{ dictionary = "names", probability = 0.7 }}

[dictionaries.names]
values = {names}

[[operations]]
include-path-regex = "^/v1/agent/"
headers = {{ Authorization = "Bearer {agent_token}" }}

# These would end the run early, by revoking its token or by pausing all placements.
[[operations]]
include-operation-id = "delete_token"
parameters = {{ "path.id" = "{spare_id}" }}

[[operations]]
include-operation-id = "pause_placements"
enabled = false
"""


@pytest.fixture(scope="module")
def document():
    return build_openapi_document(get_api_routes())


def list_operations(document):
    return [operation for path in document["paths"].values() for operation in path.values()]


def test_every_json_body_has_an_example(document):
    for operation in list_operations(document):
        body = operation.get("requestBody", {}).get("content", {}).get("application/json")
        if body is not None:
            schema = body["schema"].get("anyOf", [body["schema"]])[0]
            name = schema.get("$ref", "").rpartition("/")[2]
            model = document["components"]["schemas"].get(name, schema)
            assert "examples" in model | body | body["schema"], operation["operationId"]


def test_operation_ids_are_unique(document):
    ids = [operation["operationId"] for operation in list_operations(document)]
    assert len(set(ids)) == len(ids)


def test_released_operation_ids_still_exist(document):
    """Generated clients name their methods after these ids."""
    released_ids = set((Path(__file__).parent / "released_operation_ids.txt").read_text().split())
    assert len(released_ids) > 80
    assert released_ids <= {operation["operationId"] for operation in list_operations(document)}


def test_api_docs_list_every_error_code():
    api_docs = (REPOSITORY / "docs/api.md").read_text()
    assert [code for code in ERROR_CODES if f"`{code}`" not in api_docs] == []


def test_schemathesis_finds_no_fault(serve, postgres_url, tmp_path):
    server = serve(postgres_url, COREPAIR_EMBEDDED_SCHEDULER="false")
    api, names = server.client, [f"n-{index}" for index in range(1, 61)]
    post_fleet(
        api,
        hosts=[build_host_entry("cmp", 64, count=2), *map(build_host_entry, names)],
        groups=[{"name": name, "policy": "affinity"} for name in names],
        vms=[build_vm_entry(name, host=name) for name in names],
    )
    configuration = CONFIGURATION.format(
        names=names,
        agent_token=api.post("/v1/tokens", json={"role": "agent", "host": "a"}).json()["token"],
        spare_id=api.post("/v1/tokens", json={"role": "reader"}).json()["id"],
    )
    (tmp_path / "schemathesis.toml").write_text(
        f'headers = {{ Authorization = "Bearer {server.token}" }}\n{configuration}'
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "5", "--seed", "1"]
    command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for action in ("vm.place", "vm.move", "vm.delete", "tier.save", "fleet.import"):
        assert api.get("/v1/audit", params={"action": action}).json()["items"], result.stdout
