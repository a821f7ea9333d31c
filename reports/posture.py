"""Builds the security posture report from the service's JSON response."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from corepair.placement.model import BOUNDARIES
from corepair.reports.markup import InlineCodeText
from corepair.reports.report import Column, Figures, Note, Part, Report, Table


def format_age(since: str | None, now: datetime) -> str | None:
    if since is None:
        return None
    seconds = max((now - datetime.fromisoformat(since)).total_seconds(), 0)
    for unit, unit_seconds in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def _build_columns(*titles: str) -> list[Column]:
    return [Column(title) for title in titles]


def build_posture_report(posture: Mapping[str, Any]) -> Report:
    now, isolation = datetime.fromisoformat(posture["at"]), posture["isolation"]
    figures = {
        "Hosts": posture["hosts"],
        "Adopted": posture["hosts_adopted"],
        "Without an agent": posture["agents"]["none"],
        "Agent silent": posture["agents"]["silent"],
        "Hypervisor exposed": posture["hosts_with_hypervisor_exposed"],
        "Unknown VMs": posture["unknown_vms"],
    }
    statuses = [
        [
            name,
            entry["vms"],
            *map(entry["by_boundary"].get, BOUNDARIES),
            format_age(entry["oldest_since"], now),
        ]
        for name, entry in isolation.items()
    ]
    exposed = [
        [vm[key] for key in ("name", "tenant", "host", "boundary", "isolation")]
        + [format_age(vm["since"], now), vm["reason"]]
        for vm in posture["exposed_vms"]
    ]
    findings = [
        [entry["code"], entry["hosts"], entry["some_hosts"][0], format_age(entry["since"], now)]
        + [InlineCodeText(entry[key]) for key in ("summary", "fix")]
        for entry in posture["findings"]
    ]
    accepted = [
        [
            entry["host"],
            entry["finding"],
            entry["status"] or "not reported",
            "yes" if entry["in_effect"] else "no",
            entry["actor"],
            format_age(entry["accepted_at"], now),
            entry["reason"],
        ]
        for entry in posture["accepted_findings"]
    ]
    not_enforced = sum(entry["vms"] for name, entry in isolation.items() if name != "enforced")
    parts: list[Part] = [
        *(Note(InlineCodeText(alert), "warning") for alert in posture["alerts"]),
        Figures([(Column(title), value) for title, value in figures.items()]),
        Table(
            "isolation",
            "Running VMs",
            _build_columns("Status", "VMs", *BOUNDARIES, "Longest"),
            statuses,
        ),
        Table(
            "exposed",
            f"VMs that are not enforced ({len(exposed):,} of {not_enforced:,})",
            _build_columns("VM", "Tenant", "Host", "Boundary", "Status", "For", "Why"),
            exposed,
            terminal_rows=20,
        ),
        Table(
            "findings",
            "What agents found",
            _build_columns("Finding", "Hosts", "Such as", "Longest", "What", "Fix"),
            findings,
        ),
        Table(
            "accepted",
            "CPU findings that an admin accepted",
            _build_columns("Host", "Finding", "Kernel status", "In effect", "By", "For", "Reason"),
            accepted,
        ),
        Note(InlineCodeText(posture["limits"])),
    ]
    complete = not not_enforced and not posture["alerts"]
    return Report("Security posture", parts, posture, f"{now:%Y-%m-%d %H:%M} UTC", complete)
