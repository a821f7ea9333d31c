"""Parses a server's requirements from its flavor's extra specs and its scheduler hints."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from corepair.placement.errors import format_unknown_name
from corepair.placement.model import BOUNDARIES, Boundary, get_strongest_boundary

BOUNDARY_KEY = "corepair:boundary"

_TRUE_VALUES = frozenset({"1", "t", "true", "on", "y", "yes"})
_PASSTHROUGH = re.compile(r"pci_passthrough:alias|accel:device_profile|hw:pmem")
_DEVICE_RESOURCE = re.compile(r"resources[\w-]*:(P?V?GPU|FPGA|CUSTOM_PCI_\w+)")


@dataclass(frozen=True, slots=True)
class FlavorRequirements:
    boundary: Boundary | None = None
    """The strongest requested boundary.

    An invalid one counts as the nearest match, at least `vm`.
    """
    boundary_error: str | None = None
    """The error message for an invalid boundary key or value."""
    dedicated: bool = False
    emulator_thread: bool = False
    passthrough: bool = False
    live_migratable: bool = True
    evacuable: bool = True


def parse_requirements(
    extra_specs: Mapping[str, str],
    hints: Mapping[str, Sequence[str]],
    pinned: bool = False,
    image_properties: Mapping[str, object] | None = None,
) -> FlavorRequirements:
    """`pinned` is set if the server has dedicated CPUs for another reason, such as its image."""
    boundaries: list[Boundary] = []
    error = None
    for source, key, value in _iterate_corepair_settings(extra_specs, hints):
        normalized = value.strip().lower()
        nearest = (
            [normalized]
            if normalized in BOUNDARIES
            else get_close_matches(normalized[:100], BOUNDARIES, n=1)
        )
        boundary: Boundary = next((known for known in BOUNDARIES if known in nearest), "vm")
        if key.strip().lower() != BOUNDARY_KEY:
            error = f'{source}: unknown key "{key[:100]}"; the only one is "{BOUNDARY_KEY}"'
        elif normalized != boundary:
            error = f"{source}: {format_unknown_name('boundary', value, BOUNDARIES)}"
        boundaries.append(get_strongest_boundary(boundary, "vm") if error else boundary)

    def get_values(key: str) -> set[str]:
        """The values of a hardware property in the flavor and in the image."""
        values = extra_specs.get(f"hw:{key}"), (image_properties or {}).get(f"hw_{key}")
        return {str(value).strip().lower() for value in values if value is not None}

    has_vtpm = bool(get_values("tpm_version"))
    vtpm_migrates = extra_specs.get("hw:tpm_secret_security") == "host"
    encrypts_memory = bool(get_values("mem_encryption") & _TRUE_VALUES)
    dedicated = (
        pinned
        or bool(get_values("cpu_policy") & {"dedicated", "mixed"})
        or extra_specs.get("resources:PCPU", "0") != "0"
    )
    return FlavorRequirements(
        boundary=get_strongest_boundary(*boundaries) if boundaries else None,
        # Tenant input that is written to logs and terminals.
        boundary_error=error
        and "".join(character if character.isprintable() else "?" for character in error),
        dedicated=dedicated,
        emulator_thread=dedicated and extra_specs.get("hw:emulator_threads_policy") == "isolate",
        live_migratable=not encrypts_memory and (vtpm_migrates or not has_vtpm),
        evacuable=not has_vtpm,
        passthrough=any(
            _PASSTHROUGH.fullmatch(key) or (_DEVICE_RESOURCE.fullmatch(key) and value != "0")
            for key, value in extra_specs.items()
        ),
    )


def _iterate_corepair_settings(
    extra_specs: Mapping[str, str], hints: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, str, str]]:
    """Yield (source, key, value) for each corepair setting, including near-miss keys."""

    def is_corepair_key(key: str) -> bool:
        key = key.strip().lower()
        return key.startswith("corepair") or (
            key.endswith("boundary") and bool(get_close_matches(key, [BOUNDARY_KEY], cutoff=0.85))
        )

    yield from (
        ("flavor", key, value) for key, value in extra_specs.items() if is_corepair_key(key)
    )
    for key in filter(is_corepair_key, hints):
        yield from (("scheduler hint", key, str(value)) for value in hints[key])
