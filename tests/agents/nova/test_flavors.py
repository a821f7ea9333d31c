import pytest

from corepair.agents.nova.flavors import FlavorRequirements, parse_requirements

KEY = "corepair:boundary"


def test_unrelated_extra_specs_give_default_requirements():
    assert (
        parse_requirements({"hw:cpu_threads": "2", "resources:VGPU": "0"}, {"group": ["g"]})
        == FlavorRequirements()
    )


def test_strongest_boundary_is_selected_case_insensitively():
    assert parse_requirements(
        {KEY: " Tenant"}, {"Corepair:Boundary": ["host", "VM"]}
    ) == FlavorRequirements("vm")


@pytest.mark.parametrize(
    ("key", "value", "expected_boundary"),
    [
        (KEY, "tennant", "vm"),
        (KEY, "proces", "process"),
        (KEY, "", "vm"),
        ("corepair:boundry", "host", "vm"),
        ("corepair_boundary", "process", "process"),
        ("corpair:boundary", "vm", "vm"),
    ],
)
def test_invalid_boundary_is_reported_and_never_weakened(key, value, expected_boundary):
    for requirements in (
        parse_requirements({key: value}, {}),
        parse_requirements({}, {key: [value]}),
    ):
        assert requirements.boundary == expected_boundary
        assert (value if key == KEY else key) in requirements.boundary_error


def test_isolated_emulator_thread_counts_only_with_dedicated_cpus():
    isolate = {"hw:emulator_threads_policy": "isolate"}
    assert not parse_requirements(isolate, {}).emulator_thread
    assert parse_requirements(isolate | {"resources:PCPU": "2"}, {}).emulator_thread
    assert parse_requirements(isolate, {}, pinned=True).emulator_thread


@pytest.mark.parametrize("key", ["pci_passthrough:alias", "resources:VGPU", "resources1:VGPU"])
def test_device_request_sets_passthrough(key):
    assert parse_requirements({key: "1"}, {}).passthrough


def test_boundary_error_has_no_control_characters():
    assert parse_requirements(
        {}, {"corepair:boundary": ["\x1b[2J\nvm"]}
    ).boundary_error.isprintable()
