"""Parses the inputs of what-if queries: VM mixes, host models and scenarios.

Hosts and VMs are written as in a fleet file, and parsed by `fleet_file`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from fnmatch import translate
from typing import Any

from corepair.formats import values
from corepair.formats.fleet_file import HOST_KEYS, VM_KEYS, parse_fleet_document
from corepair.placement import validation
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import BUILT_IN_TIERS, VM, Fleet, Host, Tier, apply_tier, replace_vm
from corepair.placement.validation import require_range

FORMAT_VERSION = 1
MAX_ENTRIES = 100
"""The limit on entries in a mix, on host models, on scenarios, and on a scenario's changes."""
MAX_MIX_ENTRY_COUNT = 10_000
NEW_TENANT = "a new tenant"

_FLAVOR_KEYS = {k: v for k, v in VM_KEYS.items() if k not in ("host", "migrating_to", "state")}
_HOST_SETTINGS = {k: v for k, v in HOST_KEYS.items() if k not in ("name", "count")}
_VM_SETTINGS = {
    key: VM_KEYS[key]
    for key in ("vcpus", "memory_mb", "boundary", "paired", "movable", "utilization")
}


@contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_entry_list(value: Any) -> list[Any]:
    entries = value if isinstance(value, list) else [value]
    if value is None or not 0 < len(entries) <= MAX_ENTRIES:
        raise InputError(f"must list 1 to {MAX_ENTRIES} entries")
    return entries


def parse_section(document: Any, key: str, source: str) -> list[Any]:
    """Return the entries of `document`, which is a list or a mapping with a list under `key`."""
    with _prefix_errors(source):
        keys = values.convert_keys(
            document if isinstance(document, dict) else {key: document},
            {"version": values.parse_integer, key: _parse_entry_list},
            (key,),
        )
        if keys.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"has version {keys['version']}; this corepair reads version 1")
    return list(keys[key])


def read_mix(entries: Any, known: Fleet, default_tier: Tier | None) -> list[tuple[VM, int]]:
    """Return each VM of the mix with its count. The tenant defaults to `NEW_TENANT`."""
    mix = []
    for index, entry in enumerate(parse_section(entries, "vms", "the mix")):
        with _prefix_errors(f"vms[{index}]"):
            keys = values.convert_keys(entry, _FLAVOR_KEYS, ("vcpus", "memory_mb"))
            count = keys.get("count", 1)
            require_range("count", count, 1, MAX_MIX_ENTRY_COUNT)
            name = f"{keys['vcpus']} vCPUs, {keys['memory_mb']} MB"
            vm_entry = {"name": name, "tenant": NEW_TENANT} | _omit_key(entry, "count")
            mix.append(
                (
                    next(iter(_parse_entries(known, "vms", [vm_entry], default_tier).vms.values())),
                    count,
                )
            )
    return mix


def read_models(entries: Any) -> list[tuple[Host, Decimal | None]]:
    """Return each purchasable host model with its price."""
    models: dict[str, tuple[Host, Decimal | None]] = {}
    for index, entry in enumerate(parse_section(entries, "models", "the host models")):
        with _prefix_errors(f"models[{index}]"):
            keys = values.convert_keys(
                entry, {**_HOST_SETTINGS, "name": values.parse_string, "price": parse_price}
            )
            (host,) = _parse_entries(
                Fleet(), "hosts", [_omit_key(entry, "price")], None
            ).hosts.values()
            if host.name in models:
                raise InputError(f'the name "{host.name}" is used twice')
            models[host.name] = host, keys.get("price")
    return list(models.values())


def parse_price(value: Any) -> Decimal:
    amount = values.parse_decimal(value)
    if not 0 <= amount <= validation.MAX_PRICE:
        raise InputError(
            f"must be from 0 to {validation.MAX_PRICE:,}, not {values.format_value(value)}"
        )
    return amount


def _omit_key(entry: dict[str, Any], omitted_key: str) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items() if key.lower() != omitted_key}


def _parse_entries(known: Fleet, key: str, entries: list[Any], default_tier: Tier | None) -> Fleet:
    try:
        return parse_fleet_document({key: entries}, "", known, default_tier)
    except InputError as error:
        location = f": {key}[0]: " if len(entries) == 1 else ": "
        raise InputError(str(error).removeprefix(location).removeprefix(": ")) from None


@dataclass(frozen=True, slots=True)
class Scenario:
    name: str
    fleet: Fleet
    """Its placements may violate rules. No VM is migrating."""


def read_scenarios(entries: Any, fleet: Fleet, default_tier: Tier | None) -> list[Scenario]:
    """Return the unchanged fleet, named `now`, followed by the result of each scenario."""
    migration_targets = {name: vm.migrating_to for name, vm in fleet.vms.items() if vm.migrating_to}
    fleet = fleet.with_placements(migration_targets)
    scenarios = {"now": Scenario("now", fleet)}
    for index, entry in enumerate(parse_section(entries, "scenarios", "the scenarios")):
        with _prefix_errors(f"scenarios[{index}]"):
            converters = {"name": values.parse_string, "changes": _parse_entry_list}
            keys = values.convert_keys(entry, converters, ("name", "changes"))
            validation.validate_name("name", keys["name"])
            if keys["name"] in scenarios:
                raise InputError(f'the name "{keys["name"]}" is taken')
            changed_fleet = fleet
            for change_index, change in enumerate(keys["changes"]):
                with _prefix_errors(f"changes[{change_index}]"):
                    changed_fleet = _apply_change(changed_fleet, change, default_tier)
            scenarios[keys["name"]] = Scenario(keys["name"], changed_fleet)
    return list(scenarios.values())


def _apply_change(fleet: Fleet, change: Any, default_tier: Tier | None) -> Fleet:
    handlers: Mapping[str, Callable[[Fleet, Any], Fleet]] = {
        "add_hosts": lambda fleet, entries: _add_entries(fleet, "hosts", entries, default_tier),
        "add_vms": lambda fleet, entries: _add_entries(fleet, "vms", entries, default_tier),
        "remove_hosts": _remove_hosts,
        "remove_vms": _remove_vms,
        "set_hosts": _set_hosts,
        "set_vms": _set_vms,
        "set_tier": _set_tier,
    }
    keys = values.convert_keys(change, dict.fromkeys(handlers, lambda value: value))
    if len(keys) != 1:
        raise InputError(f"must hold exactly one of {', '.join(handlers)}")
    ((kind, details),) = keys.items()
    with _prefix_errors(kind):
        return handlers[kind](fleet, details)


def _add_entries(fleet: Fleet, key: str, entries: Any, default_tier: Tier | None) -> Fleet:
    added = _parse_entries(fleet, key, _parse_entry_list(entries), default_tier)
    if duplicates := sorted((added.hosts.keys() & fleet.hosts) | (added.vms.keys() & fleet.vms)):
        raise InputError(f'the fleet already has "{duplicates[0]}"')
    hosts, vms = {**fleet.hosts, **added.hosts}, {**fleet.vms, **added.vms}
    if len(hosts) > validation.MAX_HOSTS or len(vms) > validation.MAX_VMS:
        raise InputError(f"makes more {key} than a fleet may have")
    return replace(fleet, hosts=hosts, vms=vms)


def _match_patterns(
    kind: str, patterns: tuple[str, ...], names: Mapping[str, str | None]
) -> set[str]:
    """Return the keys of `names` whose value matches a pattern. `*` and `?` are wildcards."""
    matched_keys: set[str] = set()
    for pattern in patterns:
        matches = re.compile(translate(pattern.replace("[", "[[]"))).match
        selected = {key for key, name in names.items() if name is not None and matches(name)}
        if not selected:
            raise InputError(
                format_unknown_name(kind, pattern, sorted(set(filter(None, names.values()))))
            )
        matched_keys |= selected
    return matched_keys


def _select_names(
    kind: str, items: Mapping[str, Any], selector: Any, keys: tuple[str, ...]
) -> set[str]:
    """`selector` is a list of name patterns, or a mapping of which every key must match."""
    selector = selector if isinstance(selector, dict) else {"name": selector}
    patterns_by_key = values.convert_keys(selector, dict.fromkeys(keys, values.parse_string_list))
    selected = set(items) if patterns_by_key else set()
    for key, patterns in patterns_by_key.items():
        names = {name: getattr(item, key) for name, item in items.items()}
        selected &= _match_patterns(kind if key == "name" else key, patterns, names)
    if not selected:
        raise InputError(f"no {kind} matches")
    return selected


def _select_hosts(fleet: Fleet, selector: Any) -> set[str]:
    keys = ("name", "rack", "zone", "migration_domain", "boundary")
    return _select_names("host", fleet.hosts, selector, keys)


def _select_vms(fleet: Fleet, selector: Any) -> set[str]:
    return _select_names("VM", fleet.vms, selector, ("name", "tenant", "host", "boundary"))


def _remove_hosts(fleet: Fleet, selector: Any) -> Fleet:
    removed = _select_hosts(fleet, selector)
    fleet = fleet.with_placements(
        {name: None for name, vm in fleet.vms.items() if vm.host in removed}
    )
    return replace(fleet, hosts={name: h for name, h in fleet.hosts.items() if name not in removed})


def _remove_vms(fleet: Fleet, selector: Any) -> Fleet:
    removed = _select_vms(fleet, selector)
    return replace(fleet, vms={name: vm for name, vm in fleet.vms.items() if name not in removed})


def _parse_update(details: Any, keys: Mapping[str, values.Converter]) -> tuple[Any, dict[str, Any]]:
    settings = values.convert_keys(details, {"where": lambda value: value, **keys})
    selector = settings.pop("where", "*")
    if not settings:
        raise InputError("sets nothing")
    return selector, settings


def _set_hosts(fleet: Fleet, details: Any) -> Fleet:
    selector, settings = _parse_update(details, _HOST_SETTINGS)
    hosts = dict(fleet.hosts)
    for name in sorted(_select_hosts(fleet, selector)):
        hosts[name] = replace(hosts[name], **settings)
        with _prefix_errors(name):
            validation.validate_host(hosts[name])
    return replace(fleet, hosts=hosts)


def _set_vms(fleet: Fleet, details: Any) -> Fleet:
    selector, settings = _parse_update(details, _VM_SETTINGS)
    if settings.get("boundary") == "process":
        settings.setdefault("paired", False)
    vms = dict(fleet.vms)
    for name in sorted(_select_vms(fleet, selector)):
        vms[name] = replace_vm(vms[name], **settings)
        with _prefix_errors(name):
            validation.validate_vm(vms[name])
    return replace(fleet, vms=vms)


def _set_tier(fleet: Fleet, details: Any) -> Fleet:
    """The tenants' VMs get the tier's boundary, whether it is stronger or weaker than theirs."""
    keys = values.convert_keys(
        details, {"tenants": values.parse_string_list, "tier": values.parse_string}, ("tier",)
    )
    tiers = {**BUILT_IN_TIERS, **fleet.tiers}
    if keys["tier"] not in tiers:
        raise InputError(format_unknown_name("tier", keys["tier"], tiers))
    tier = tiers[keys["tier"]]
    all_tenants = {
        name: name for name in (*fleet.tenants, *(vm.tenant for vm in fleet.vms.values()))
    }
    tenants = _match_patterns("tenant", keys.get("tenants", ("*",)), all_tenants)
    if not tenants:
        raise InputError("names no tenant")
    vms = dict(fleet.vms)
    for name, vm in fleet.vms.items():
        if vm.tenant in tenants:
            old_tier = tiers[fleet.tenants.get(vm.tenant, "host")]
            paired = vm.paired and not old_tier.paired and tier.boundary != "process"
            base_vm = replace(
                vm, boundary=tier.boundary, paired=paired, traits=vm.traits - old_tier.traits
            )
            vms[name] = apply_tier(base_vm, tier)
    return replace(fleet, vms=vms, tenants={**fleet.tenants, **dict.fromkeys(tenants, tier.name)})
