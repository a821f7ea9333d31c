"""`corepair plans`: review, approve and execute the service's migration plans."""

import time
from collections.abc import Sequence
from itertools import islice
from typing import Any

import click

from corepair.cli.options import drop_unset_options
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS, print_json, show_progress
from corepair.cli.records import MAX_LISTED_NAMES, print_records
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.cli.stored_plans import MOVE_COLUMNS, format_plan_status, print_stored_plan
from corepair.placement.errors import InputError
from corepair.placement.formatting import format_truncated_list

_MAX_LISTED_PLANS = 100

command = ServiceGroup("plans", default_action="list")

_plan_argument = click.argument("plan_id", type=int, metavar="PLAN")
_vms_argument = click.argument("vms", nargs=-1, required=True, metavar="VM...")


@command.command("list")
@click.option("--state", help="proposed, running, paused, done, partial, failed, ...")
@click.option("--goal")
@click.pass_obj
def list_plans(service: ServiceContext, /, **filters: str | None) -> None:
    """list the newest 100 plans"""
    query = drop_unset_options(limit=_MAX_LISTED_PLANS, **filters)
    plans = islice(service.client.iter_items("/v1/plans", **query), _MAX_LISTED_PLANS)
    service.print_list(plans, "id goal state origin created_at progress")


@command.command("show")
@_plan_argument
@click.pass_obj
def display_plan(service: ServiceContext, plan_id: int) -> None:
    """show a plan's moves, and what it gains"""
    plan = service.client.get(f"/v1/plans/{plan_id}")
    (print_json if service.json_output else print_stored_plan)(plan)


@command.command("check")
@_plan_argument
@click.pass_obj
def check_plan(service: ServiceContext, plan_id: int) -> int:
    """recheck a plan on the current fleet; exits with 1 on a stale move, or N+1 lost or unknown"""
    result = service.client.get(f"/v1/plans/{plan_id}/stale-moves")
    stale_moves = result["moves"]
    if stale_moves and not service.json_output:
        print_records(stale_moves, MOVE_COLUMNS)
    lines = [f"{len(stale_moves):,} moves are stale."]
    if exposed_hosts := result["losing_n_plus_one"]:
        names = format_truncated_list(exposed_hosts, MAX_LISTED_NAMES)
        lines.append(f"The plan costs N+1: the VMs of {names} could not all restart.")
    if undecided_hosts := result["unknown_n_plus_one"]:
        names = format_truncated_list(undecided_hosts, MAX_LISTED_NAMES)
        lines.append(f"N+1 is unknown for {names}: the search reached its limit.")
    service.print_result(result, *lines)
    return EXIT_INCOMPLETE if stale_moves or exposed_hosts or undecided_hosts else EXIT_SUCCESS


@command.command("approve")
@_plan_argument
@click.option(
    "--executor",
    type=click.Choice(("manual", "openstack")),
    help="default: openstack, if Nova can migrate its VMs",
)
@click.option(
    "--allow-restarts/--no-allow-restarts",
    default=None,
    help="whether to restart elsewhere the VMs of hosts that are down",
)
@click.option(
    "--no-n-plus-one",
    is_flag=True,
    help="even if the plan costs N+1, or its effect on N+1 is unknown",
)
@click.pass_obj
def approve_plan(
    service: ServiceContext, /, plan_id: int, no_n_plus_one: bool, **options: Any
) -> int:
    """start a plan, without its stale moves"""
    body = drop_unset_options(n_plus_one=not no_n_plus_one, **options)
    plan = service.client.post(f"/v1/plans/{plan_id}/approve", body)
    if plan["state"] != "running":
        service.print_result(plan, format_plan_status(plan))
        return EXIT_SUCCESS if plan["state"] == "done" else EXIT_INCOMPLETE
    next_action = "next" if plan["executor"] == "manual" else "follow"
    hint = f"Now run `corepair plans {next_action} {plan['id']}`."
    service.print_result(plan, format_plan_status(plan), hint)
    return EXIT_SUCCESS


@command.command("follow")
@_plan_argument
@click.pass_obj
def follow_plan(service: ServiceContext, plan_id: int) -> int:
    """wait while a plan runs; exits with 1 unless it ends as done"""
    client, path = service.client, f"/v1/plans/{plan_id}/progress"
    with show_progress(f"plan {plan_id}") as update_progress:
        while (plan := client.get_with_retry(path))["state"] == "running":
            remaining_moves = plan["progress"]["waiting"] + plan["progress"]["running"]
            update_progress(format_plan_status(plan), 1 - remaining_moves / plan["moves"])
            time.sleep(1)
    service.print_result(plan, format_plan_status(plan))
    return EXIT_SUCCESS if plan["state"] == "done" else EXIT_INCOMPLETE


@command.command("pause")
@_plan_argument
@click.pass_obj
def pause_plan(service: ServiceContext, plan_id: int) -> None:
    """start no more moves; running ones continue"""
    _post_transition(service, plan_id, "pause")


@command.command("resume")
@_plan_argument
@click.pass_obj
def resume_plan(service: ServiceContext, plan_id: int) -> None:
    """continue a paused plan"""
    _post_transition(service, plan_id, "resume")


@command.command("cancel")
@_plan_argument
@click.pass_obj
def cancel_plan(service: ServiceContext, plan_id: int) -> None:
    """reject a proposal, or stop a plan and remove its cordons; running moves continue"""
    _post_transition(service, plan_id, "cancel")


@command.command("next")
@_plan_argument
@click.option("--limit", type=int, metavar="N", help="the maximum of concurrent moves")
@click.pass_obj
def start_next_moves(service: ServiceContext, plan_id: int, limit: int | None) -> None:
    """without OpenStack: reserve capacity for the next moves, and list those to execute now"""
    result = service.client.post(f"/v1/plans/{plan_id}/moves", drop_unset_options(limit=limit))
    if service.json_output:
        print_json(result)
    elif result["moves"]:
        print_records(result["moves"], "vm source target kind reason")
        print(f"Migrate these, then run `corepair plans done {plan_id} VM...`, or `failed`.")
    else:
        print(format_plan_status(service.client.get(f"/v1/plans/{plan_id}/progress")))


@command.command("done")
@_plan_argument
@_vms_argument
@click.pass_obj
def report_done_moves(service: ServiceContext, plan_id: int, vms: tuple[str, ...]) -> None:
    """without OpenStack: report that VMs now run on their targets"""
    _report_outcome(service, plan_id, vms, "done", None)


@command.command("failed")
@_plan_argument
@_vms_argument
@click.option("--reason")
@click.pass_obj
def report_failed_moves(
    service: ServiceContext, plan_id: int, vms: tuple[str, ...], reason: str | None
) -> None:
    """without OpenStack: report that VMs remain on their sources"""
    _report_outcome(service, plan_id, vms, "failed", reason)


def _post_transition(service: ServiceContext, plan_id: int, transition: str) -> None:
    plan = service.client.post(f"/v1/plans/{plan_id}/{transition}")
    service.print_result(plan, format_plan_status(plan))


def _report_outcome(
    service: ServiceContext, plan_id: int, vms: Sequence[str], state: str, detail: str | None
) -> None:
    """Validate every name in `vms` before reporting any."""
    client, path = service.client, f"/v1/plans/{plan_id}"
    moves = [move for wave in client.get(path)["waves"] for move in wave]
    latest_move_by_vm = {move["vm"]: move for move in moves if move["started_at"]}
    reportable_states = ("running", "needless", "skipped", state)
    for vm in vms:
        if vm not in latest_move_by_vm or latest_move_by_vm[vm]["state"] not in reportable_states:
            raise InputError(
                f'no move of "{vm}" is under way in plan {plan_id}; '
                f"`corepair plans next {plan_id}` lists those that are"
            )
    outcome = drop_unset_options(state=state, detail=detail)
    for vm in vms:
        client.put(f"{path}/moves/{latest_move_by_vm[vm]['position']}", outcome)
    plan = client.get(path + "/progress")
    service.print_result(plan, format_plan_status(plan))
