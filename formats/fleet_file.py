"""Reads and writes fleet files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from corepair.formats import values
from corepair.formats.documents import load_document, read_file, replace_file
from corepair.placement import validation
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import (
    BUILT_IN_TIERS,
    DEFAULT_TIER,
    VM,
    Fleet,
    Group,
    Host,
    Tier,
    apply_tier,
    build_vm,
    replace_vm,
)
from corepair.placement.validation import GROUP_SCHEMA, HOST_SCHEMA, TIER_SCHEMA, VM_SCHEMA

FORMAT_VERSION = 1

NamedEntity = TypeVar("NamedEntity", Host, VM, Group, Tier)

HOST_KEYS: Mapping[str, values.Converter] = {
    **values.build_converters(HOST_SCHEMA),
    "count": values.parse_integer,
    # Null means unknown, which is treated as leaking.
    "smt_leaks": lambda value: value is None or values.parse_boolean(value),
}
VM_KEYS: Mapping[str, values.Converter] = {
    **values.build_converters(VM_SCHEMA),
    "count": values.parse_integer,
}
GROUP_KEYS: Mapping[str, values.Converter] = values.build_converters(GROUP_SCHEMA)
_TIER_KEYS: Mapping[str, values.Converter] = values.build_converters(TIER_SCHEMA)
_TENANT_KEYS: Mapping[str, values.Converter] = {
    "name": values.parse_string,
    "tier": values.parse_string,
}


def _parse_entry_list(value: Any) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise InputError(f"must be a list, not {values.format_value(value)}")
    return value or []


_SECTIONS: Mapping[str, values.Converter] = {
    "version": values.parse_integer,
    **dict.fromkeys(("hosts", "groups", "tiers", "tenants", "vms"), _parse_entry_list),
}


class EntryError(InputError):
    """An error in entry `index` of `section`, for callers that map it to a source location."""

    def __init__(self, section: str, index: int, reason: str) -> None:
        super().__init__(f"{section}[{index}]: {reason}")
        self.section, self.index, self.reason = section, index, reason


def read_fleet(path: str | Path) -> Fleet:
    return parse_fleet(read_file(path), str(path))


def parse_fleet(
    data: bytes,
    source: str,
    known: Fleet | None = None,
    default_tier: Tier | None = None,
    *,
    apply_tiers: bool = True,
) -> Fleet:
    document = load_document(data, source)
    return parse_fleet_document(document, source, known, default_tier, apply_tiers=apply_tiers)


def parse_fleet_document(
    document: Any,
    source: str,
    known: Fleet | None = None,
    default_tier: Tier | None = None,
    *,
    apply_tiers: bool = True,
) -> Fleet:
    """Return only the entries of `document`. Its references may resolve to entries of `known`.

    Without `apply_tiers`, VMs keep their stated values, for a caller that stores those separately
    from the tier's. A VM without a boundary inherits that of its tenant's tier in both cases.
    """
    try:
        if document is None:
            raise InputError("is empty; a fleet file lists hosts and vms")
        sections = values.convert_keys(document, _SECTIONS)
        if sections.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"has version {sections['version']}; this corepair reads version 1")
        return parse_fleet_sections(sections, known, default_tier, apply_tiers=apply_tiers)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def parse_fleet_sections(
    sections: dict[str, Any],
    known: Fleet | None = None,
    default_tier: Tier | None = None,
    *,
    apply_tiers: bool = True,
) -> Fleet:
    """Read lists of entries, keyed by section. Raises only `EntryError`."""
    known = known or Fleet()
    hosts = _parse_section(sections, "hosts", _parse_host, validation.MAX_HOSTS)
    groups = _expand_counts(_parse_section(sections, "groups", _parse_group, validation.MAX_VMS))
    tiers = _expand_counts(_parse_section(sections, "tiers", _parse_tier, validation.MAX_HOSTS))
    all_tiers = {**BUILT_IN_TIERS, **known.tiers, **tiers}
    tenants = _parse_tenants(sections.get("tenants", []), all_tiers)
    tier_names = {**known.tenants, **tenants}
    default = default_tier or all_tiers[DEFAULT_TIER]
    host_names = {name for host, count in hosts for name in expand_names(host.name, count)}
    host_names.update(known.hosts)

    def read_vm(entry: Any) -> tuple[VM, int | None]:
        keys = values.convert_keys(entry, VM_KEYS, VM_SCHEMA.required_keys)
        count, keys["groups"] = keys.pop("count", None), keys.pop("group", ())
        tier = all_tiers[tier_names[keys["tenant"]]] if keys["tenant"] in tier_names else None
        if inherits_boundary := "boundary" not in keys:
            tier = tier or default
            keys["boundary"] = tier.boundary
        vm = build_vm(keys)
        # An inherited process boundary supersedes `paired`; only an explicit one contradicts it.
        stated_vm = replace_vm(vm, paired=False) if inherits_boundary and vm.paired else vm
        validation.validate_vm(stated_vm)
        for host in (vm.host, vm.migrating_to):
            if host is not None and host not in host_names:
                raise InputError(format_unknown_name("host", host, host_names))
        for group in vm.groups:
            if group not in groups and group not in known.groups:
                raise InputError(format_unknown_name("group", group, [*groups, *known.groups]))
        return apply_tier(vm, tier) if tier and apply_tiers else vm, count

    vms = _parse_section(sections, "vms", read_vm, validation.MAX_VMS)
    return Fleet(_expand_counts(hosts), _expand_counts(vms), groups, tiers, tenants)


def find_vms_with_key(document: Any, key: str) -> set[str]:
    """The names of the VMs whose entries have `key`, in a valid `document`."""
    names: set[str] = set()
    for entry in values.convert_keys(document, _SECTIONS).get("vms", ()):
        if not entry.keys() <= VM_KEYS.keys():
            entry = {name.lower(): value for name, value in entry.items()}
        if key in entry:
            count = VM_KEYS["count"](entry["count"]) if "count" in entry else None
            names.update(expand_names(VM_KEYS["name"](entry["name"]), count))
    return names


def expand_names(name: str, count: int | None) -> list[str]:
    return [name] if count is None else [f"{name}-{number}" for number in range(1, count + 1)]


def _parse_section(
    sections: dict[str, Any],
    key: str,
    parse_entry: Callable[[Any], tuple[NamedEntity, int | None]],
    limit: int,
) -> list[tuple[NamedEntity, int | None]]:
    """Read and validate every entry, with its count."""
    entries: list[tuple[NamedEntity, int | None]] = []
    names = _NameRegistry()
    total_count = index = 0
    try:
        for index, entry in enumerate(sections.get(key, [])):  # noqa: B007
            item, count = parse_entry(entry)
            if count is not None:
                if not 1 <= count <= limit:
                    raise InputError(f"count must be from 1 to {limit:,}, not {count}")
                validation.validate_name("name", f"{item.name}-{count}")
            total_count += count or 1
            if total_count > limit:
                raise InputError(f"makes more than the limit of {limit:,} {key}")
            if (duplicate := names.add_names(item.name, count)) is not None:
                raise InputError(f'the name "{duplicate}" is used twice')
            entries.append((item, count))
    except InputError as error:
        raise EntryError(key, index, str(error)) from None
    return entries


def _expand_counts(entries: list[tuple[NamedEntity, int | None]]) -> dict[str, NamedEntity]:
    return {
        expanded.name: expanded
        for item, count in entries
        for expanded in (_expand_entity(item, count) if count else (item,))
    }


class _NameRegistry:
    """Finds a duplicate among the names that `expand_names` would return, without listing them."""

    def __init__(self) -> None:
        self._plain_names: set[str] = set()
        self._count_by_prefix: dict[str, int] = {}
        self._min_number_by_prefix: dict[str, int] = {}

    def add_names(self, name: str, count: int | None) -> str | None:
        """Return the first of the entry's names that was added before, if any."""
        if count is not None:
            number = 1 if name in self._count_by_prefix else self._min_number_by_prefix.get(name)
            self._count_by_prefix[name] = count
            return f"{name}-{number}" if number is not None and number <= count else None
        if name in self._plain_names:
            return name
        self._plain_names.add(name)
        prefix, _, suffix = name.rpartition("-")
        if not (suffix.isascii() and suffix.isdigit()) or suffix[0] == "0":
            return None
        number = int(suffix)
        if number < self._min_number_by_prefix.get(prefix, number + 1):
            self._min_number_by_prefix[prefix] = number
        return name if number <= self._count_by_prefix.get(prefix, 0) else None


def _expand_entity(item: NamedEntity, count: int) -> list[NamedEntity]:
    return [replace(item, name=name) for name in expand_names(item.name, count)]


def _parse_host(entry: Any) -> tuple[Host, int | None]:
    keys = values.convert_keys(entry, HOST_KEYS, HOST_SCHEMA.required_keys)
    count = keys.pop("count", None)
    host = Host(**keys)
    validation.validate_host(host)
    return host, count


def _parse_group(entry: Any) -> tuple[Group, None]:
    group = Group(**values.convert_keys(entry, GROUP_KEYS, GROUP_SCHEMA.required_keys))
    validation.validate_group(group)
    return group, None


def _parse_tier(entry: Any) -> tuple[Tier, None]:
    tier = Tier(**values.convert_keys(entry, _TIER_KEYS, TIER_SCHEMA.required_keys))
    validation.validate_tier(tier)
    return tier, None


def _parse_tenants(entries: list[Any], tiers: Mapping[str, Tier]) -> dict[str, str]:
    tenants: dict[str, str] = {}
    for index, entry in enumerate(entries):
        try:
            keys = values.convert_keys(entry, _TENANT_KEYS, ("name", "tier"))
            validation.validate_name("name", keys["name"])
            if keys["name"] in tenants:
                raise InputError(f'the name "{keys["name"]}" is used twice')
            if keys["tier"] not in tiers:
                raise InputError(format_unknown_name("tier", keys["tier"], tiers))
        except InputError as error:
            raise EntryError("tenants", index, str(error)) from None
        tenants[keys["name"]] = keys["tier"]
    return tenants


def serialize_fleet(fleet: Fleet, *, explicit_state: bool = False) -> dict[str, Any]:
    """Convert `fleet` to JSON types, omitting default values. Parsing the result restores it.

    With `explicit_state`, each VM on a host has `state`, because a load keeps an omitted one.
    """
    vms = _serialize_entities(VM, fleet.vms)
    if explicit_state:
        for entry, vm in zip(vms, fleet.vms.values(), strict=True):
            if vm.host is not None:
                entry["state"] = vm.state
    optional_sections = {
        "groups": _serialize_entities(Group, fleet.groups),
        "tiers": _serialize_entities(Tier, fleet.tiers),
        "tenants": [{"name": name, "tier": tier} for name, tier in fleet.tenants.items()],
    }
    return {
        "hosts": _serialize_entities(Host, fleet.hosts),
        **{key: entries for key, entries in optional_sections.items() if entries},
        "vms": vms,
    }


def _serialize_entities(
    entity_type: type[NamedEntity], items: Mapping[str, NamedEntity]
) -> list[dict[str, Any]]:
    # The service derives the fields that equality ignores, so files omit them.
    stored_fields = [field for field in fields(entity_type) if field.compare]
    keys = [
        (field.name, "group" if field.name == "groups" else field.name, field.default)
        for field in stored_fields
    ]
    return [
        {
            key: value if type(value) in (str, int, bool) else _serialize_value(value)
            for attribute, key, default in keys
            if (value := getattr(item, attribute)) != default
        }
        for item in items.values()
    ]


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Decimal):
        # A string keeps the digits that a float would lose.
        return float(value) if Decimal(repr(float(value))) == value else format(value, "f")
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return sorted(value) if isinstance(value, frozenset) else value


def write_fleet(fleet: Fleet, path: str | Path, *, explicit_state: bool = False) -> None:
    """Write YAML if the name ends in .yaml or .yml, else JSON, one host or VM to a line."""
    path, document = Path(path), serialize_fleet(fleet, explicit_state=explicit_state)
    encode = json.JSONEncoder(ensure_ascii=False).encode
    if path.suffix.lower() in (".yaml", ".yml"):
        # JSON is valid YAML, and its quoting keeps every name a string.
        text = "".join(
            f"{key}:\n" + "".join(f"  - {encode(entry)}\n" for entry in entries)
            if entries
            else f"{key}: []\n"
            for key, entries in document.items()
        )
    else:
        sections = (
            f' "{key}": [' + ",".join(f"\n  {encode(entry)}" for entry in entries) + "\n ]"
            for key, entries in document.items()
        )
        text = "{\n" + ",\n".join(sections) + "\n}\n"
    replace_file(path, text.encode())
