"""The fleet overview and the security posture report."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from starlette.responses import Response

from corepair.api.dashboard.context import DashboardRequestContext, build_url
from corepair.api.dashboard.host_cards import HOST_SORT_KEYS, build_host_card
from corepair.api.pagination import MAX_PAGE_SIZE, PageRequest
from corepair.api.routes.jobs import list_periodic_work
from corepair.api.routes.plans import list_plans
from corepair.control.agents.posture import FleetPosture, build_fleet_posture
from corepair.control.state.summary import FleetTotals, summarize_fleet
from corepair.placement.checker import find_group_violations
from corepair.reports.markup import InlineCodeText
from corepair.reports.posture import build_posture_report

MAX_HOST_CARDS = 6


@dataclass(frozen=True, slots=True)
class Alert:
    is_urgent: bool
    text: str
    url: str
    count: int | None = None


def show_overview(context: DashboardRequestContext) -> Response:
    if not context.can_call("read_summary"):
        return context.redirect_to("vms")
    summary, posture = (
        summarize_fleet(context.service.store),
        build_fleet_posture(context.service, 0),
    )
    with context.service.store.open_view() as cache:
        loads, sort_key = cache.cluster_state.occupancy.loads, HOST_SORT_KEYS["most stranded"]
        used_hosts = [name for name in loads if cache.vms_by_host[name]] or loads
        most_stranded_hosts = heapq.nsmallest(
            MAX_HOST_CARDS, used_hosts, key=lambda name: sort_key(loads[name])
        )
        cards = [build_host_card(cache, name) for name in most_stranded_hosts]
        vcpu_count = sum(load.shared.threads + load.dedicated.threads for load in loads.values())
        inactive_host_vm_count = sum(
            len(cache.vms_by_host[name]) for name in loads if cache.get_host(name).state != "active"
        )
        groups = cache.cluster_state.occupancy.group_members.values()
        hard_groups = (members for members in groups if not members.group.soft)
        violated_group_count = sum(any(find_group_violations(members)) for members in hard_groups)
    alerts = [
        *_list_fleet_alerts(summary, posture, inactive_host_vm_count, violated_group_count),
        *_list_plan_and_task_alerts(context),
    ]
    return context.render_page(
        "overview.html",
        summary=summary,
        posture=posture,
        vcpu_count=vcpu_count,
        cards=cards,
        alerts=sorted(
            (alert for alert in alerts if alert.count != 0), key=lambda alert: not alert.is_urgent
        ),
    )


def _list_fleet_alerts(
    summary: FleetTotals,
    posture: FleetPosture,
    inactive_host_vm_count: int,
    violated_group_count: int,
) -> Iterator[Alert]:
    if summary.paused:
        yield Alert(True, f"Placements are paused: {summary.paused}", build_url(""))
    yield from (
        Alert(True, InlineCodeText(alert), build_url("posture")) for alert in posture.alerts
    )
    violated_count, unplaced_count = posture.isolation["violated"].vms, summary.vms["unplaced"]
    unadopted_count = posture.hosts - posture.hosts_adopted
    yield Alert(
        True,
        "VMs whose boundary is violated",
        build_url("vms", isolation="violated"),
        violated_count,
    )
    yield Alert(True, "Overfull hosts", build_url("hosts", only="overfull"), summary.hosts_overfull)
    yield Alert(True, "Groups whose policy is violated", build_url("plans"), violated_group_count)
    yield Alert(
        True, "Silent agents", build_url("hosts", only="agent silent"), posture.agents["silent"]
    )
    yield Alert(
        False,
        "VMs on hosts that are not active",
        build_url("hosts", only="not active"),
        inactive_host_vm_count,
    )
    yield Alert(False, "VMs waiting for a host", build_url("vms", state="unplaced"), unplaced_count)
    yield Alert(
        False, "Hosts that are not adopted", build_url("hosts", only="not adopted"), unadopted_count
    )
    yield Alert(
        False, "Hosts with no agent", build_url("hosts", only="no agent"), posture.agents["none"]
    )
    yield Alert(False, "VMs reported only by agents", build_url("posture"), posture.unknown_vms)
    for finding in posture.findings:
        text = InlineCodeText(f"Hosts that report: {finding.summary}")
        yield Alert(False, text, build_url("posture"), finding.hosts)


def _list_plan_and_task_alerts(context: DashboardRequestContext) -> Iterator[Alert]:
    service, caller = context.service, context.caller
    for plan in list_plans(service, caller, PageRequest(5, None)).items:
        if plan.state in ("proposed", "paused", "failed") and plan.moves:
            state = "waits for approval" if plan.state == "proposed" else f"is {plan.state}"
            text = f"Plan {plan.id} ({plan.goal}) {state}"
            yield Alert(plan.state == "failed", text, build_url("plan", id=plan.id))
    for task in list_periodic_work(service, caller, PageRequest(MAX_PAGE_SIZE, None)).items:
        if task.failures:
            yield Alert(True, f"{task.name} fails: {task.error}", build_url(""))


def show_posture(context: DashboardRequestContext) -> Response:
    report = build_posture_report(msgspec.to_builtins(build_fleet_posture(context.service)))
    return context.render_page("report.html", report=report, section="posture")
