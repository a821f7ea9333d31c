"""Parses policies, matches them to libvirt domains, and merges an outdated one. No I/O."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from corepair.agents.node.libvirt import DomainStatus
from corepair.agents.protocol import REPORT_INTERVAL_S, SAMPLE_INTERVAL_S, HostPolicy, VMPolicy
from corepair.placement.leaks import AcceptedLeak
from corepair.placement.model import BOUNDARIES, BOUNDARY_STRENGTH, get_strongest_boundary


def _get_field(
    document: Any, key: str, expected_type: type | tuple[type, ...], default: object = None
) -> Any:
    value = document.get(key, default) if isinstance(document, dict) else None
    if not isinstance(value, expected_type):
        raise ValueError(f"{key} is missing or of the wrong type")
    return value


def parse_policy(document: Any) -> HostPolicy:
    """Raises ValueError. A VM with a boundary that this release does not know is omitted."""
    return HostPolicy(
        lineage=_get_field(document, "lineage", str),
        serial=_get_field(document, "serial", int),
        adopted=_get_field(document, "adopted", bool),
        vms=tuple(
            VMPolicy(
                _get_field(vm, "name", str),
                _get_field(vm, "tenant", str),
                vm["boundary"],
                _get_field(vm, "paired", bool, False),
                _get_field(vm, "dedicated", bool, False),
                _get_field(vm, "domain", (str, type(None))),
                _get_field(vm, "promised", bool, True),
            )
            for vm in _get_field(document, "vms", list, [])
            if _get_field(vm, "boundary", str) in BOUNDARIES
        ),
        supersedes=_get_field(document, "supersedes", (str, type(None))),
        tag=_get_field(document, "tag", str, ""),
        report_interval_s=_get_field(
            document, "report_interval_s", (int, float), REPORT_INTERVAL_S
        ),
        sample_interval_s=_get_field(
            document, "sample_interval_s", (int, float), SAMPLE_INTERVAL_S
        ),
        accepted_leaks=tuple(map(_parse_leak, _get_field(document, "accepted_leaks", list, []))),
    )


def _parse_leak(entry: Any) -> AcceptedLeak:
    match entry:
        case [str(name), str(status)]:
            return name, status
    raise ValueError("an entry of accepted_leaks is not a name and a status")


def match_domains(
    policy: HostPolicy | None, statuses: Iterable[DomainStatus]
) -> dict[str, VMPolicy]:
    """The policy of each libvirt domain that has one, by the domain's name."""
    vms = {vm.name: vm for vm in policy.vms} if policy else {}
    statuses = list(statuses)
    matched = {status.name: vms.pop(status.uuid) for status in statuses if status.uuid in vms}
    # Tenants choose names, so a name never matches a domain that Nova created.
    by_domain_name = {vm.domain: vm for vm in vms.values()}
    return {
        s.name: by_domain_name[s.name]
        for s in statuses
        if s.name in by_domain_name and not s.from_nova
    } | matched


def is_older(received: HostPolicy, cached: HostPolicy) -> bool:
    if received.lineage != cached.lineage:
        return received.supersedes != cached.lineage
    return received.serial < cached.serial


def merge_policy(received: HostPolicy, cached: HostPolicy | None) -> HostPolicy:
    """An older `received` policy, as from a restored backup, can only make `cached` stricter."""
    if cached is None or not is_older(received, cached):
        return received
    vms = {vm.name: vm for vm in cached.vms}
    for vm in received.vms:
        # A VM that the cached policy does not name has a cookie of its own, and keeps that.
        vms[vm.name] = _merge_strictest(vm, vms.get(vm.name) or replace(vm, boundary="vm"))
    return replace(
        received,
        lineage=cached.lineage,
        serial=cached.serial,
        supersedes=None,
        adopted=cached.adopted or received.adopted,
        vms=tuple(vms.values()),
        accepted_leaks=tuple(
            leak for leak in received.accepted_leaks if leak in cached.accepted_leaks
        ),
    )


def _merge_strictest(received: VMPolicy, cached: VMPolicy) -> VMPolicy:
    boundary = get_strongest_boundary(received.boundary, cached.boundary)
    return VMPolicy(
        cached.name,
        received.tenant
        if BOUNDARY_STRENGTH[received.boundary] > BOUNDARY_STRENGTH[cached.boundary]
        else cached.tenant,
        boundary,
        paired=(received.paired or cached.paired) and boundary != "process",
        dedicated=received.dedicated or cached.dedicated,
        domain=cached.domain,
        promised=received.promised or cached.promised,
    )
