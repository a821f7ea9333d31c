import json
from dataclasses import replace
from decimal import Decimal

import pytest

from corepair.formats.fleet_file import parse_fleet, read_fleet, write_fleet
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet, Tier
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm

HOSTS = "hosts: [{name: h, cores: 4, memory_mb: 8192, boundary: vm}]\n"


def parse_text(text, **options):
    return parse_fleet(text.encode(), "fleet.yaml", **options)


def build_document_with_vm(more="", name="v"):
    return f"{HOSTS}vms: [{{name: {name}, tenant: t, vcpus: 1, memory_mb: 512, {more}}}]\n"


def test_count_expands_to_numbered_names():
    read = parse_text(
        build_document_with_vm("count: 2, host: h-3").replace("cores: 4", "cores: 4, count: 3")
    )
    assert (list(read.hosts), list(read.vms)) == (["h-1", "h-2", "h-3"], ["v-1", "v-2"])


@pytest.mark.parametrize(
    "name", ["no", "on", "0123", "1e3", "1.10", "42", "12:30", "2024-01-01", "0x1F", "1_000", "-0"]
)
def test_names_are_not_coerced(name):
    assert list(parse_text(build_document_with_vm(name=name)).vms) == [name]


@pytest.mark.parametrize(
    ("stated", "tier", "boundary"),
    [
        ("", None, "vm"),
        ("boundary: host", None, "host"),
        ("", "host", "host"),
        ("boundary: host", "tenant", "tenant"),
        ("boundary: process", "vm", "process"),
    ],
)
def test_explicit_boundary_applies_unless_tier_is_stronger(stated, tier, boundary):
    tenants = f"tenants: [{{name: t, tier: {tier}}}]" if tier else ""
    assert parse_text(build_document_with_vm(stated) + tenants).vms["v"].boundary == boundary


def test_references_resolve_to_known_fleet():
    known = Fleet(
        hosts={"old": make_host("old")},
        tiers={"gold": Tier("gold", "process")},
        tenants={"t": "gold"},
    )
    read = parse_text(build_document_with_vm("host: old"), known=known)
    assert (list(read.hosts), read.vms["v"].boundary) == (["h"], "process")


def test_anchors_letter_case_and_byte_order_mark_do_not_affect_result():
    untidy = (
        "\ufeff---\r\nHosts:\r\n"
        "  - &small {Name: a, cores: '4', memory_mb: 8192.0, boundary: VM}\r\n"
        "  - {<<: *small, Name: b, smt_leaks: No, cpu_ratio: 1.15}\r\nvms:\r\n---\r\n"
    )
    expected = make_fleet(
        make_host("a", 4, 8192), make_host("b", 4, 8192, smt_leaks=False, cpu_ratio="1.15")
    )
    assert parse_text(untidy) == expected


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
BAD = {
    'vms[0]: unknown key "boundry"; did you mean "boundary"?': build_document_with_vm(
        "boundry: process"
    ),
    'unknown key "host"; did you mean "hosts"?': "host: []",
    "vms[0]: boundary must be host, tenant, vm or process, not 'tenent'": build_document_with_vm(
        "boundary: tenent"
    ),
    "vms[0]: boundary must be host, tenant, vm or process, not empty": build_document_with_vm(
        "boundary: "
    ),
    'line 2: the key "boundary" is given twice': build_document_with_vm(
        "boundary: vm, boundary: host"
    ),
    'vms[0]: the key "boundary" is given twice': build_document_with_vm(
        "boundary: vm, Boundary: host"
    ),
    'the key "cores" is given twice in "h"': '{"hosts": [{"name": "h", "cores": 1, "cores": 2}]}',
    'vms[0]: unknown host "hh"; did you mean "h"?': build_document_with_vm("host: hh"),
    'vms[0]: unknown group "db"': build_document_with_vm("group: db"),
    'tenants[0]: unknown tier "gold"': "tenants: [{name: t, tier: gold}]",
    "tiers[0]: the built-in tier vm keeps its boundary": "tiers: [{name: vm, boundary: host}]",
    "vms[0]: paired contradicts": build_document_with_vm("paired: true, boundary: process"),
    "vms[0]: count must be from 1 to 2,000,000": build_document_with_vm("count: 1000000000000"),
    "vms[0]: vcpus must be from 1": build_document_with_vm().replace("vcpus: 1", "vcpus: -1"),
    "vms[0]: vcpus must be a whole number, not true": build_document_with_vm().replace(
        "vcpus: 1", "vcpus: true"
    ),
    "vms[0]: vcpus must be a whole number, not 1.5": build_document_with_vm().replace(
        "vcpus: 1", "vcpus: 1.5"
    ),
    "vms[0]: name must be a name, not empty": build_document_with_vm(name="null"),
    "holds a character that cannot be printed": build_document_with_vm(name='"a\\e[2J"'),
    'hosts[0]: the key "boundary" is missing': HOSTS.replace(", boundary: vm", ""),
    "hosts[0]: reserved_cores must be from 0 to 4": HOSTS.replace("4,", "4, reserved_cores: 5,"),
    "hosts[0]: cpu_ratio must be a number": HOSTS.replace("4,", "4, cpu_ratio: .nan,"),
    'hosts[1]: the name "h" is used twice': f"hosts: [&h {HOSTS[8:-2]}, *h]",
    "aliases expand to more than": BOMB,
    "undefined or recursive anchor": "hosts: &a [*a]",
    "nested more than 32 levels": "hosts: " + "[" * 100,
    "is nested more than": "[" * 100_000,
    "too many digits": '{"hosts": ' + "9" * 10_000 + "}",
    "python/name:os.system is not supported": "hosts: !!python/name:os.system x",
    "line 1, column 9: not valid YAML": "hosts: a: b",
    "a second YAML document": f"{HOSTS}---\nvms: []\n",
    "is empty": "# nothing\n",
    "has version 2": "version: 2",
}


@pytest.mark.parametrize("message", BAD)
def test_invalid_input_is_reported_with_location(message):
    with pytest.raises(InputError, match=r"^fleet\.yaml: ") as refusal:
        parse_text(BAD[message])
    assert message in str(refusal.value)


@pytest.mark.parametrize("suffix", [".json", ".yaml"])
@pytest.mark.parametrize("seed", range(8))
def test_write_then_read_round_trips(seed, suffix, tmp_path):
    made = generate_random_fleet(seed, placed=0.5)
    odd = (
        make_vm('no: "é" 😀 \\', utilization=0.00001),
        make_host("0123", cpu_ratio="1.000000000000000001"),
    )
    made = replace(
        made,
        vms={**made.vms, odd[0].name: odd[0]},
        hosts={**made.hosts, odd[1].name: odd[1]},
        tiers={"gold": Tier("gold", "vm", price=Decimal("0.0125"))},
        tenants={"other": "gold"},
    )
    write_fleet(made, tmp_path / f"fleet{suffix}")
    assert read_fleet(tmp_path / f"fleet{suffix}") == made
    assert [path.name for path in tmp_path.iterdir()] == [f"fleet{suffix}"]


def test_empty_fleet_is_written_as_valid_json(tmp_path):
    write_fleet(Fleet(), tmp_path / "fleet.json")
    assert json.loads((tmp_path / "fleet.json").read_text()) == {"hosts": [], "vms": []}
