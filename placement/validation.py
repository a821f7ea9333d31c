"""The schemas and cross-field rules of host, VM, group and tier entries.

The fleet-file parser and the API's request models are both derived from these schemas.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, fields
from decimal import Decimal
from functools import partial
from typing import Any, Literal, get_args

from corepair.placement.errors import InputError
from corepair.placement.model import (
    BOUNDARIES,
    VM,
    Group,
    Host,
    HostBoundary,
    HostState,
    Policy,
    PowerState,
    Scheduler,
    Scope,
    Tier,
)

MAX_HOSTS = 100_000
MAX_VMS = 2_000_000
MAX_CORES = 16_384
MAX_THREADS_PER_CORE = 8
MAX_VCPUS = 16_384
MAX_MEMORY_MB = 2**30
MAX_RATIO = 1_000
MAX_NAME_LENGTH = 255
MAX_LABELS = 1_000
"""The maximum number of traits of a host, VM or tier, and of groups of a VM."""
MAX_PRICE = 10**9
MAX_DECIMAL_PLACES = 18

# Control codes, line breaks, zero-width spaces, bidirectional controls and non-characters.
_UNPRINTABLE_CHARACTERS = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2066-\u2069\ud800-\uf8ff\ufeff\ufffe\uffff]"
)


def validate_name(key: str, name: str | None) -> None:
    """Names are written to terminals, logs and databases, so control characters are rejected."""
    if name is None:
        return
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InputError(f"{key} must have 1 to {MAX_NAME_LENGTH} characters")
    if not name.isprintable() and _UNPRINTABLE_CHARACTERS.search(name):
        raise InputError(f"{key} {name!r} holds a character that cannot be printed")
    if name != name.strip():
        raise InputError(f"{key} {name!r} starts or ends with a space")


def require_range(key: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{key} must be from {low:,} to {high:,}, not {value}")


FieldType = Literal[
    "name", "name_set", "name_list", "integer", "float", "decimal", "boolean", "choice"
]


@dataclass(frozen=True, slots=True)
class EntryField:
    """The type and range of one key of an entry."""

    type: FieldType
    minimum: int = 0
    maximum: int = 0
    excludes_minimum: bool = False
    choices: tuple[str, ...] = ()
    attribute: str | None = None
    """The model attribute, if its name differs from the key."""
    is_derived_if_omitted: bool = False
    """The key is optional although the model attribute has no default."""
    description: str | None = None


class EntrySchema:
    """The keys of one entry type. Their defaults are those of the dataclass `model`."""

    def __init__(self, model: type[Host | VM | Group | Tier], **entry_fields: EntryField) -> None:
        self.fields: Mapping[str, EntryField] = entry_fields
        self.attributes = {key: field.attribute or key for key, field in entry_fields.items()}
        model_defaults = {field.name: field.default for field in fields(model)}
        self.defaults: Mapping[str, Any] = {
            key: model_defaults[attribute]
            for key, attribute in self.attributes.items()
            if model_defaults[attribute] is not MISSING
        }
        self.required_keys = tuple(
            key
            for key, field in entry_fields.items()
            if key not in self.defaults and not field.is_derived_if_omitted
        )
        self._validators = [
            (self.attributes[key], self.defaults.get(key), validator)
            for key, field in entry_fields.items()
            if (validator := _build_validator(key, field))
        ]

    def validate_fields(self, entry: Host | VM | Group | Tier) -> None:
        """Check the names and ranges of `entry`. Its types and defaults are assumed to be valid."""
        for attribute, default, validator in self._validators:
            if (value := getattr(entry, attribute)) is not default:
                validator(value)


def _build_validator(key: str, field: EntryField) -> Callable[[Any], None] | None:
    match field.type:
        case "name":
            return partial(validate_name, key)
        case "name_set" | "name_list":
            return partial(_validate_labels, key.removesuffix("s"))
        case "integer" | "float":
            return lambda value: require_range(key, value, field.minimum, field.maximum)
        case "decimal":
            return partial(_validate_decimal, key, field)
        case "boolean" | "choice":
            return None


def _validate_labels(key: str, labels: Collection[str]) -> None:
    if len(labels) > MAX_LABELS:
        require_range(f"the number of {key}s", len(labels), 0, MAX_LABELS)
    for label in labels:
        validate_name(key, label)


def _validate_decimal(key: str, field: EntryField, value: Decimal) -> None:
    if not value.is_finite() or not field.minimum <= value <= field.maximum:
        raise InputError(f"{key} must be from {field.minimum} to {field.maximum}, not {value}")
    if int(value.as_tuple().exponent) < -MAX_DECIMAL_PLACES:
        raise InputError(f"{key} may have at most {MAX_DECIMAL_PLACES} decimal places")
    if field.excludes_minimum and value == field.minimum:
        raise InputError(f"{key} must be above {field.minimum}")


_NAME = EntryField("name")
_TRAITS = EntryField("name_set")
_BOOLEAN = EntryField("boolean")
_CORE_COUNT = EntryField("integer", 0, MAX_CORES)
_HOST_MEMORY_MB = EntryField("integer", 0, MAX_MEMORY_MB)
_ALLOCATION_RATIO = EntryField("decimal", 0, MAX_RATIO, excludes_minimum=True)

HOST_SCHEMA = EntrySchema(
    Host,
    name=_NAME,
    cores=_CORE_COUNT,
    memory_mb=_HOST_MEMORY_MB,
    boundary=EntryField("choice", choices=get_args(HostBoundary)),
    threads_per_core=EntryField("integer", 1, MAX_THREADS_PER_CORE),
    single_cores=_CORE_COUNT,
    reserved_cores=_CORE_COUNT,
    dedicated_cores=_CORE_COUNT,
    reserved_memory_mb=_HOST_MEMORY_MB,
    cpu_ratio=_ALLOCATION_RATIO,
    memory_ratio=_ALLOCATION_RATIO,
    smt_leaks=_BOOLEAN,
    mitigated=_BOOLEAN,
    scheduler=EntryField("choice", choices=get_args(Scheduler)),
    state=EntryField("choice", choices=get_args(HostState)),
    rack=_NAME,
    zone=_NAME,
    traits=_TRAITS,
    migration_domain=_NAME,
)
VM_SCHEMA = EntrySchema(
    VM,
    name=EntryField("name", description="Unique within its tenant."),
    tenant=_NAME,
    vcpus=EntryField("integer", 1, MAX_VCPUS),
    memory_mb=EntryField("integer", 1, MAX_MEMORY_MB),
    boundary=EntryField(
        "choice",
        choices=BOUNDARIES,
        is_derived_if_omitted=True,
        description="Defaults to that of the tenant's tier, which may offer stronger ones.",
    ),
    host=_NAME,
    group=EntryField("name_list", attribute="groups"),
    zone=_NAME,
    traits=_TRAITS,
    movable=_BOOLEAN,
    dedicated=_BOOLEAN,
    paired=_BOOLEAN,
    utilization=EntryField("float", 0, 1),
    emulator_thread=_BOOLEAN,
    migrating_to=_NAME,
    state=EntryField("choice", choices=get_args(PowerState)),
    live_migratable=_BOOLEAN,
    evacuable=_BOOLEAN,
)
GROUP_SCHEMA = EntrySchema(
    Group,
    name=_NAME,
    policy=EntryField("choice", choices=get_args(Policy)),
    scope=EntryField("choice", choices=get_args(Scope)),
    max_per_scope=EntryField("integer", 1, MAX_VMS),
    soft=_BOOLEAN,
)
TIER_SCHEMA = EntrySchema(
    Tier,
    name=_NAME,
    boundary=EntryField("choice", choices=BOUNDARIES),
    traits=_TRAITS,
    paired=_BOOLEAN,
    price=EntryField("decimal", 0, MAX_PRICE, description="Per vCPU-hour."),
)


def validate_host(host: Host) -> None:
    HOST_SCHEMA.validate_fields(host)
    require_range("single_cores", host.single_cores, 0, host.cores)
    require_range("reserved_cores", host.reserved_cores, 0, host.cores)
    require_range("dedicated_cores", host.dedicated_cores, 0, host.cores - host.reserved_cores)
    require_range("reserved_memory_mb", host.reserved_memory_mb, 0, host.memory_mb)


def _validate_pairing(entry: VM | Tier) -> None:
    if entry.paired and entry.boundary == "process":
        raise InputError("paired contradicts the process boundary, which gives each vCPU a core")


def validate_vm(vm: VM) -> None:
    VM_SCHEMA.validate_fields(vm)
    _validate_pairing(vm)
    if vm.groups and len(set(vm.groups)) < len(vm.groups):
        raise InputError("a group is named twice")
    if vm.emulator_thread and not vm.dedicated:
        raise InputError("emulator_thread needs dedicated: true")
    if vm.migrating_to is not None and vm.host in (None, vm.migrating_to):
        raise InputError("migrating_to needs a host, and must differ from it")


def validate_group(group: Group) -> None:
    GROUP_SCHEMA.validate_fields(group)
    if group.policy == "affinity" and group.max_per_scope != 1:
        raise InputError("max_per_scope applies only to anti-affinity")


def validate_tier(tier: Tier) -> None:
    TIER_SCHEMA.validate_fields(tier)
    if tier.name in BOUNDARIES and tier.boundary != tier.name:
        raise InputError(f"the built-in tier {tier.name} keeps its boundary; use another name")
    _validate_pairing(tier)
