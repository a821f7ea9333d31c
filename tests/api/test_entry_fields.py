"""A fleet file and the API accept and reject the same entries.

The entries have JSON's own types. A file also converts text such as "4", which the API rejects.
"""

import json
from urllib.parse import quote

import pytest

from corepair.formats.fleet_file import parse_fleet
from corepair.placement.errors import InputError
from corepair.placement.validation import GROUP_SCHEMA, HOST_SCHEMA, TIER_SCHEMA, VM_SCHEMA

SCHEMAS = {"hosts": HOST_SCHEMA, "vms": VM_SCHEMA, "groups": GROUP_SCHEMA, "tiers": TIER_SCHEMA}
VALID_ENTRIES = {
    "hosts": {"name": "h", "cores": 16_384, "memory_mb": 2**30, "boundary": "vm"},
    "vms": {"name": "v", "tenant": "open", "vcpus": 2, "memory_mb": 1024},
    "groups": {"name": "g", "policy": "anti-affinity"},
    "tiers": {"name": "t", "boundary": "vm"},
}
REFERENCED_ENTRIES = {
    "groups": [{"name": "db", "policy": "anti-affinity"}],
    "tenants": [{"name": "open", "tier": "host"}, {"name": "strict", "tier": "process"}],
}
FILE_ONLY_VM_KEYS = {"host", "migrating_to", "state", "live_migratable", "evacuable"}
INVALID_NAMES = ["x" * 256, " x", "a\tb", "a\u202eb"]


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture(autouse=True)
def _load_referenced_entries(api):
    api.post("/v1/fleet", json=REFERENCED_ENTRIES).raise_for_status()


def is_accepted_by_file(section, entry):
    document = REFERENCED_ENTRIES | {section: [entry]}
    try:
        parse_fleet(json.dumps(document).encode(), "fleet.json")
    except InputError:
        return False
    return True


def is_accepted_by_api(api, section, entry):
    if section == "vms":
        response = api.post("/v1/dry-runs", json=entry)
    else:
        body = {key: value for key, value in entry.items() if key != "name"}
        response = api.put(f"/v1/{section}/{quote(entry['name'], safe='')}", json=body)
    assert response.status_code in (200, 422), response.text
    return response.is_success


def list_edge_values(field):
    """Return the valid and the invalid values at the edges of `field`."""
    match field.type:
        case "name":
            return ["é/1", "x" * 255], INVALID_NAMES
        case "name_set":
            labels = [f"label-{index}" for index in range(1001)]
            return [[], labels[:1000]], [labels, [""], *([name] for name in INVALID_NAMES)]
        case "name_list":
            return [None, [], "db", ["db"]], ["", ["db", "db"], ["unknown"]]
        case "boolean":
            return [False], [0, [], "maybe"]
        case "choice":
            return list(field.choices), ["other", 1]
    valid, invalid = [field.maximum], [field.minimum - 1, field.maximum + 1, True, "many"]
    (invalid if field.excludes_minimum else valid).append(field.minimum)
    (invalid if field.type == "integer" else valid).append(field.minimum + 0.5)
    if field.type == "decimal":
        valid.append("0." + "1" * 18)
        invalid.append("0." + "1" * 19)
    return valid, invalid


@pytest.mark.parametrize("section", SCHEMAS)
def test_file_and_api_enforce_the_same_field_ranges(api, section):
    for key, field in SCHEMAS[section].fields.items():
        if section == "vms" and key in FILE_ONLY_VM_KEYS:
            continue
        for values, expected in zip(list_edge_values(field), (True, False), strict=True):
            for value in values:
                entry = VALID_ENTRIES[section] | {key: value}
                assert is_accepted_by_file(section, entry) == expected, (key, value)
                assert is_accepted_by_api(api, section, entry) == expected, (key, value)


@pytest.mark.parametrize("section", SCHEMAS)
def test_file_and_api_require_the_same_keys(api, section):
    for omitted_key in VALID_ENTRIES[section].keys() - {"name"}:
        entry = {key: value for key, value in VALID_ENTRIES[section].items() if key != omitted_key}
        assert not is_accepted_by_file(section, entry), omitted_key
        assert not is_accepted_by_api(api, section, entry), omitted_key


def test_file_and_api_enforce_the_same_cross_field_rules(api):
    for section, overrides, expected in [
        ("hosts", {"cores": 4, "single_cores": 4}, True),
        ("hosts", {"cores": 4, "single_cores": 5}, False),
        ("hosts", {"cores": 4, "reserved_cores": 5}, False),
        ("hosts", {"cores": 4, "reserved_cores": 1, "dedicated_cores": 3}, True),
        ("hosts", {"cores": 4, "reserved_cores": 2, "dedicated_cores": 3}, False),
        ("hosts", {"memory_mb": 8, "reserved_memory_mb": 9}, False),
        ("hosts", {"coers": 4}, False),
        ("vms", {"paired": True, "boundary": "vm"}, True),
        ("vms", {"paired": True, "boundary": "process"}, False),
        ("vms", {"paired": True, "tenant": "strict"}, True),
        ("vms", {"emulator_thread": True, "dedicated": True}, True),
        ("vms", {"emulator_thread": True}, False),
        ("groups", {"policy": "affinity", "max_per_scope": 2}, False),
        ("tiers", {"paired": True}, True),
        ("tiers", {"paired": True, "boundary": "process"}, False),
        ("tiers", {"name": "vm"}, True),
        ("tiers", {"name": "tenant"}, False),
    ]:
        entry = VALID_ENTRIES[section] | overrides
        assert is_accepted_by_file(section, entry) == expected, overrides
        assert is_accepted_by_api(api, section, entry) == expected, overrides
