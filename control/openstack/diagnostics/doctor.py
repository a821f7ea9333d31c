"""Configuration checks of the cloud, the scheduler's nova.conf and the service."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from corepair.agents.nova.flavors import parse_requirements
from corepair.control.openstack.diagnostics.allocation_candidates import estimate_candidate_count
from corepair.control.openstack.diagnostics.trial_sync import run_trial_sync
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import (
    SCHEDULER_HINTS_NOVA_VERSION,
    CloudClient,
    CloudError,
    format_version,
)
from corepair.control.openstack.nova.records import FlavorRecord, Server
from corepair.placement.formatting import format_truncated_list

Level = Literal["ok", "warning", "error"]
PLUGIN_MODULE = "corepair.agents.nova.scheduler"
MAX_MISSED_SYNCS = 20
FILTER_TIMEOUT_SECONDS = 300
DEFAULT_MAX_PLACEMENT_RESULTS = "1000"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    level: Level
    detail: str


def _build_check(
    name: str, passed: object, ok_detail: str, failure_detail: str, level: Level = "error"
) -> Check:
    return Check(name, "ok", ok_detail) if passed else Check(name, level, failure_detail)


def check_cloud(cloud: CloudClient, nova_conf: str = "") -> Iterator[Check]:
    limits = [
        DEFAULT_MAX_PLACEMENT_RESULTS,
        *_parse_nova_conf(nova_conf)["scheduler", "max_placement_results"],
    ]
    try:
        yield from _run_cloud_checks(cloud, limits[-1])
    except CloudError as error:
        yield Check("access", "error", str(error))


def _run_cloud_checks(cloud: CloudClient, candidate_limit: str) -> Iterator[Check]:
    version = f"Nova offers API {format_version(cloud.max_microversion)}"
    yield _build_check(
        "version",
        cloud.max_microversion >= SCHEDULER_HINTS_NOVA_VERSION,
        version,
        f"{version}, which shows no scheduler hints: only the filter will see them",
        "warning",
    )
    unreachable_hosts = [
        s.host for s in queries.read_services(cloud).values() if s.status == "UNKNOWN"
    ]
    yield _build_check(
        "cells",
        not unreachable_hosts,
        "every cell responds",
        f"no response for {format_truncated_list(unreachable_hosts)}",
    )
    report = run_trial_sync(cloud)
    yield _build_check(
        "trial sync",
        report.complete,
        f"read {report.servers_read} servers",
        "not every server could be read",
    )
    yield from (Check("trial sync", "warning", note) for note in report.notes)
    yield _build_check(
        "hypervisors",
        report.hosts,
        f"{report.hosts} are in Nova and Placement",
        "no hypervisor is usable",
    )
    candidate_count = estimate_candidate_count(cloud, report.hosts)
    yield _build_check(
        "candidates",
        candidate_limit.isdecimal() and int(candidate_limit) >= candidate_count,
        f"a boot has about {candidate_count} allocation candidates, and Nova takes "
        f"{candidate_limit}",
        f"raise [scheduler] max_placement_results from {candidate_limit} to at least "
        f"{candidate_count}, the allocation candidates of a boot on {report.hosts} hosts, "
        "or Nova may offer the filter no adopted host",
        "warning",
    )
    for server in cloud.get_resource(
        "/servers/detail", "servers", list[Server], {"all_tenants": "1", "limit": 20}
    ):
        if server.flavor is not None and server.vm_state == "active":
            yield _build_check(
                "access",
                server.host is not None and server.flavor.extra_specs is not None,
                "servers show their hosts and extra specs",
                "Nova's policy hides servers' hosts or extra specs from this user",
            )
            break
    flavors = cloud.list_resources(
        "/flavors/detail", "flavors", FlavorRecord, {"is_public": "None"}
    )
    flavor_errors = [
        Check("flavors", "error", f"{flavor.name} will not boot: {problem}")
        for flavor in flavors
        if (problem := parse_requirements(flavor.extra_specs, {}).boundary_error)
    ]
    yield from flavor_errors or [Check("flavors", "ok", "no boundary is misspelt")]


def check_nova_conf(text: str) -> Iterator[Check]:
    values = _parse_nova_conf(text)

    def get_last_value(section: str, key: str, default: str = "") -> str:
        return (values[section, key] or [default])[-1]

    def get_list_option(key: str) -> list[str]:
        return [name.strip() for name in get_last_value("filter_scheduler", key).split(",")]

    available = values["filter_scheduler", "available_filters"]
    yield _build_check(
        "filter",
        f"{PLUGIN_MODULE}.CorepairFilter" in available and len(available) > 1,
        "CorepairFilter is available in addition to Nova's filters",
        "available_filters must be given twice: as nova.scheduler.filters.all_filters "
        f"and as {PLUGIN_MODULE}.CorepairFilter",
    )
    yield _build_check(
        "filter",
        get_list_option("enabled_filters")[-1] == "CorepairFilter",
        "CorepairFilter runs last",
        "enabled_filters must end with CorepairFilter",
    )
    yield _build_check(
        "weigher",
        f"{PLUGIN_MODULE}.CorepairWeigher" in get_list_option("weight_classes")
        and get_last_value("filter_scheduler", "host_subset_size", "1") == "1",
        "a failed build can move to an alternate host",
        "a failed build has no alternate host, unless weight_classes has "
        f"{PLUGIN_MODULE}.CorepairWeigher and host_subset_size is 1",
        "warning",
    )
    yield _build_check(
        "service",
        get_last_value("corepair", "url")
        and (get_last_value("corepair", "token") or get_last_value("corepair", "token_file")),
        f"the filter calls {get_last_value('corepair', 'url')}",
        "[corepair] needs url, and token or token_file",
    )


def _parse_nova_conf(text: str) -> dict[tuple[str, str], list[str]]:
    """Unlike configparser, oslo.config keeps every value of a key that is repeated."""
    values: dict[tuple[str, str], list[str]] = defaultdict(list)
    section, current_values = "", [""]
    for line in text.removeprefix("\ufeff").splitlines():
        stripped_line = line.strip()
        if not stripped_line or stripped_line[0] in "#;":
            continue
        if line[0].isspace():
            current_values[-1] += stripped_line
        elif stripped_line[0] == "[":
            section = stripped_line.strip("[]").lower()
        else:
            separator_index = min(
                (
                    stripped_line.index(separator)
                    for separator in "=:"
                    if separator in stripped_line
                ),
                default=0,
            )
            current_values = values[section, stripped_line[:separator_index].strip()]
            current_values.append(stripped_line[separator_index + 1 :].strip().strip("\"'"))
    return values


def check_service(status: Mapping[str, Any]) -> Iterator[Check]:
    """`status` is the response to GET /v1/openstack/status."""

    def get_age_seconds(key: str) -> float:
        if status[key] is None:
            return float("inf")
        timestamp, now = (datetime.fromisoformat(status[name]) for name in (key, "now"))
        return (now - timestamp).total_seconds()

    if status["cloud"] is None:
        yield Check("sync", "error", "set COREPAIR_OPENSTACK_CLOUD for the service")
        return
    yield _build_check(
        "sync",
        get_age_seconds("synced_at") <= max(status["sync_seconds"] * MAX_MISSED_SYNCS, 60),
        f"{status['hosts']} hosts and {status['vms']} VMs, "
        f"{get_age_seconds('synced_at'):.0f} s ago",
        f"last sync: {status['synced_at'] or 'never'}; GET /v1/periodic-work shows the error",
    )
    yield from (Check("sync", "warning", note) for note in status["notes"])
    if status["paused"]:
        yield Check("placements", "error", f"they are paused: {status['paused']}")
    yield _build_check(
        "filter",
        get_age_seconds("filter_seen_at") <= FILTER_TIMEOUT_SECONDS,
        "a scheduler refreshes its cached policy",
        f"no scheduler has fetched the policy in {FILTER_TIMEOUT_SECONDS} s; "
        "search nova-scheduler's log for corepair",
        "warning",
    )
    yield _build_check(
        "token",
        not status["filter_auth_failing"],
        "no scheduler's token was rejected in the last five minutes",
        "a scheduler's token was rejected, so it places by its cached policy. Give it a valid one "
        "with the scheduler role; GET /v1/audit?subject=nova-filter shows its address",
    )
    tenant_count = status["promised_tenants"]
    yield _build_check(
        "adoption",
        status["adopted_hosts"],
        f"{status['adopted_hosts']} of {status['hosts']} hosts are adopted",
        "no host is adopted, so nothing is isolated"
        + (f", and the {tenant_count} tenants on a tier cannot boot" if tenant_count else ""),
        "error" if tenant_count else "warning",
    )
    yield _build_check(
        "agents",
        not status["unmeasured_hosts"],
        "an agent has measured every adopted host",
        f"{status['unmeasured_hosts']} adopted hosts serve no promised VM, because no agent has "
        "measured them: start their agents, or disown them",
    )
    yield _build_check(
        "isolation",
        not status["broken_promises"],
        "no VM that was promised isolation is known to lack it",
        f"{status['broken_promises']} VMs that were promised isolation lack it",
    )
