"""Pages to request, review, approve and monitor migration plans."""

from collections import Counter

from starlette.responses import Response

from corepair.api.dashboard.context import DashboardRequestContext
from corepair.api.dashboard.host_cards import HostCard, build_host_card
from corepair.api.routes import plans as plan_routes
from corepair.control.plans.approval import get_default_executor
from corepair.control.state.cache import FleetCache
from corepair.placement.errors import InputError

MOVES_PER_PAGE = 100
REFRESH_SECONDS = 2
MAX_HOST_CARDS = 4

_PLAN_ACTIONS = {
    "pause": plan_routes.pause_plan,
    "resume": plan_routes.resume_plan,
    "cancel": plan_routes.cancel_plan,
}


def show_plans(context: DashboardRequestContext) -> Response:
    page = plan_routes.list_plans(context.service, context.caller, context.get_page_request(25))
    return context.render_page("plans.html", page=page)


def submit_plan_request(context: DashboardRequestContext) -> Response:
    body = plan_routes.PlanIn.model_validate(
        {
            "goal": context.get_text("goal"),
            "hosts": [context.get_name("host")]
            if "host" in context.fields
            else context.get_names("hosts"),
            "max_moves": context.get_integer("max_moves"),
            "n_plus_one": "skip_n_plus_one" not in context.fields,
        }
    )
    return context.redirect_to(
        "job", id=plan_routes.submit_plan(body, context.service, context.caller).id
    )


def _build_before_and_after_cards(
    cache: FleetCache, moves: list[plan_routes.PlanMoveOut]
) -> list[tuple[HostCard, HostCard]]:
    """Return current and projected cards for the hosts with the most pending `moves`."""
    pending_moves = [move for move in moves if move.state in ("waiting", "running")]
    target_by_vm_id = {move.vm_id: move.target for move in pending_moves}
    arrivals = [
        (cache.vms[vm_id].vm, host) for vm_id, host in target_by_vm_id.items() if vm_id in cache.vms
    ]
    moving_vm_names = {vm.name for vm, _ in arrivals}
    move_counts = Counter(
        host for move in pending_moves for host in (move.source, move.target) if host in cache.hosts
    )
    cards = []
    for name, _ in move_counts.most_common(MAX_HOST_CARDS):
        vms = [
            vm
            for vm in cache.cluster_state.occupancy.residents[name].values()
            if vm.name not in moving_vm_names
        ]
        vms += [vm for vm, host in arrivals if host == name]
        cards.append((build_host_card(cache, name), build_host_card(cache, name, vms)))
    return cards


def show_plan(context: DashboardRequestContext) -> Response:
    plan = plan_routes.read_whole_plan(context.get_row_id(), context.service, context.caller)
    moves = [move for wave in plan.waves for move in wave]
    offset = max(context.get_integer("offset") or 0, 0)
    # A refresh resets the keyboard focus, so automatic refresh is opt-in.
    auto_refresh = "follow" in context.fields and plan.state == "running"
    is_open = plan.state in ("proposed", "running", "paused")
    with context.service.store.open_view() as cache:
        cards = _build_before_and_after_cards(cache, moves if is_open else [])
    response = context.render_page(
        "plan.html",
        plan=plan,
        cards=cards,
        executor=get_default_executor(context.service, plan.id),
        moves=moves[offset : offset + MOVES_PER_PAGE],
        running_moves=[move for move in moves if move.state == "running"],
        restart_count=sum(move.kind == "evacuate" for move in moves),
        offset=offset,
        page_size=MOVES_PER_PAGE,
        auto_refresh=auto_refresh,
    )
    if auto_refresh:
        response.headers["Refresh"] = str(REFRESH_SECONDS)
    return response


def submit_approval(context: DashboardRequestContext) -> Response:
    body = plan_routes.ApprovalIn(
        allow_restarts="allow_restarts" in context.fields,
        n_plus_one="skip_n_plus_one" not in context.fields,
    )
    approved = plan_routes.approve_plan(context.get_row_id(), context.service, context.caller, body)
    return context.redirect_to(
        "plan", id=approved.id, follow=None if approved.executor == "manual" else 1
    )


def submit_plan_action(context: DashboardRequestContext) -> Response:
    if (decision := _PLAN_ACTIONS.get(context.get_name("decision"))) is None:
        raise InputError(f"decision must be one of {', '.join(_PLAN_ACTIONS)}")
    context.require_permission(decision.__name__)
    return context.redirect_to(
        "plan", id=decision(context.get_row_id(), context.service, context.caller).id
    )


def start_moves(context: DashboardRequestContext) -> Response:
    plan_routes.start_plan_moves(context.get_row_id(), context.service, context.caller)
    return context.redirect_to("plan", id=context.get_row_id())


def report_move(context: DashboardRequestContext) -> Response:
    outcome = plan_routes.OutcomeIn.model_validate({"state": context.get_text("state")})
    position = context.get_row_id("position")
    plan_routes.report_plan_move(
        context.get_row_id(), position, outcome, context.service, context.caller
    )
    return context.redirect_to("plan", id=context.get_row_id())
