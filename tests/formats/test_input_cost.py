"""A small invalid file is refused without being expanded."""

import gzip
import itertools
import json

import pytest
import yaml

from corepair.formats import fleet_file, fleet_prefix
from corepair.formats.documents import load_document
from corepair.formats.tables import TableFile
from corepair.placement.errors import InputError
from support.api_requests import build_host_entry, build_vm_entry


def read_vms(*entries):
    vms = [build_vm_entry(name, **({"count": count} if count else {})) for name, count in entries]
    return fleet_file.parse_fleet_sections({"vms": vms}).vms


def test_duplicate_name_is_detected_before_count_expansion(monkeypatch):
    monkeypatch.delattr(fleet_file, "_expand_entity")
    with pytest.raises(InputError, match='"v-7" is used twice'):
        read_vms(("v", 1_999_999), ("v-7", None))


def test_duplicate_detection_matches_name_expansion():
    choices = list(itertools.product(("v", "v-1", "v-3", "v-01", "v-1-2"), (None, 2, 3)))
    for entries in itertools.product(choices, repeat=3):
        names = [name for entry in entries for name in fleet_file.expand_names(*entry)]
        if len(set(names)) == len(names):
            assert list(read_vms(*entries)) == names
        else:
            with pytest.raises(InputError, match="used twice"):
                read_vms(*entries)


def test_gzip_with_extreme_compression_ratio_is_rejected():
    with pytest.raises(InputError, match="unpacks to more than the limit of 8 MB"):
        TableFile(gzip.compress(b"\n" * 9 * 2**20), "bill.csv.gz")


ENCODERS = {
    "json": lambda document: json.dumps(document).encode(),
    "yaml": lambda document: yaml.dump(document, Dumper=yaml.CDumper, sort_keys=False).encode(),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize(
    "fields", [{"group": list(range(900))}, {"host": "absent"}, {"vcpus": 0}, {"vcpu": 1}]
)
def test_first_entry_error_is_detected_from_prefix(encode, fields):
    vms = [
        build_vm_entry("first") | fields,
        *(build_vm_entry(f"v{index}") for index in range(1500)),
    ]
    data = encode({"hosts": [build_host_entry()], "vms": vms})
    with pytest.raises(InputError) as expected:
        fleet_file.parse_fleet_document(load_document(data, "fleet"), "fleet")
    with pytest.raises(InputError) as raised:
        fleet_prefix.check_first_entries(data + b"\n]not parsed", "fleet")
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_prefix_check_accepts_valid_file(encode, monkeypatch):
    sections = {
        "version": 1,
        "vms": [build_vm_entry(name, host="h1", group=["g"], traits=["a},"]) for name in "abc"],
        "tenants": [{"name": name, "tier": "gold"} for name in "abc"],
        "Hosts": [build_host_entry("h0"), build_host_entry("h2"), build_host_entry("h1")],
        "groups": [{"name": "g", "policy": "affinity"}],
        "tiers": [{"name": "gold", "boundary": "vm"}],
    }
    monkeypatch.setattr(fleet_prefix, "MIN_FILE_BYTES", 0)
    for document in (sections, dict(reversed(sections.items()))):
        data = encode(document)
        assert len(fleet_file.parse_fleet(data, "fleet").vms) == 3
        for prefix_bytes in range(len(data)):
            monkeypatch.setattr(fleet_prefix, "PREFIX_BYTES", prefix_bytes)
            fleet_prefix.check_first_entries(data, "fleet")
