"""Routes to request, review, approve and execute migration plans."""

from datetime import datetime
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Connection, select

from corepair.api.fields import Name, RequestBody, StrictBool, build_examples_config
from corepair.api.pagination import Page, Pagination, apply_filters
from corepair.api.routes.jobs import JobOut, RowId, TimeLimit, build_job_view
from corepair.api.routing import Admin, Operator, ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal
from corepair.control.db.tables.jobs import plans
from corepair.control.plans import approval, execution
from corepair.control.plans.proposals import request_plan
from corepair.control.plans.repository import (
    Executor,
    MoveState,
    PlanOrigin,
    PlanState,
    StoredPlan,
    count_moves,
    decode_plan_row,
    group_by_wave,
    read_moves,
    read_plan,
)
from corepair.control.service import Service
from corepair.placement.plan import (
    FailoverResult,
    FleetSummary,
    Goal,
    MoveKind,
    Objective,
    PlanStatus,
    WaveLimits,
)
from corepair.placement.validation import MAX_HOSTS, MAX_VMS
from corepair.solver.planners.request import RebalanceRequest

router = create_router("Plans")

PlanRunner = Annotated[Principal, allow_roles("admin", "scheduler")]
Count = Annotated[int, Field(ge=0, le=MAX_VMS, strict=True)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_VMS, strict=True)]
HostNames = Annotated[list[Name], Field(max_length=MAX_HOSTS)]


class LimitsIn(RequestBody):
    per_host: PositiveCount = WaveLimits().per_host
    total: PositiveCount = WaveLimits().total


class PlanIn(RequestBody):
    model_config = build_examples_config(
        {"goal": "pair", "max_moves": 50}, {"goal": "drain", "hosts": ["cmp-1"]}
    )

    goal: Goal
    hosts: HostNames = Field([])
    """Hosts to drain, with any goal."""
    closed_hosts: HostNames = Field([])
    """Hosts that must not be migration targets."""
    max_moves: Count | None = None
    time_limit: TimeLimit | None = None
    """In seconds."""
    limits: LimitsIn = LimitsIn()
    """Limits on concurrent migrations."""
    headroom: Annotated[float, Field(ge=0, lt=1, strict=True)] = 0
    """The fraction of each host's capacity that moves other than repairs leave free."""
    n_plus_one: StrictBool = True
    """Keep enough failover capacity to restart the VMs of any one host."""
    spare_hosts: Count = 0
    evacuate: StrictBool = True
    """Plan restarts for the VMs of hosts that are down."""


class ApprovalIn(RequestBody):
    model_config = build_examples_config({"executor": "manual"})

    executor: Executor | None = None
    """Defaults to `openstack` if a cloud is configured and Nova can execute at least one move."""
    allow_restarts: StrictBool | None = None
    """Required if the plan evacuates a host that is down. False skips those moves."""
    n_plus_one: StrictBool = True
    """False approves a plan that loses N+1, or whose effect on N+1 is unknown."""


class StartIn(RequestBody):
    model_config = build_examples_config({"limit": 4})

    limit: PositiveCount = MAX_VMS
    """The maximum number of running moves. A wave starts only after the previous one has ended."""


class OutcomeIn(RequestBody):
    model_config = build_examples_config(
        {"state": "done"}, {"state": "failed", "detail": "it timed out"}
    )

    state: Literal["done", "failed"]
    detail: Name | None = None


class PlanMoveOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    position: int
    wave: int
    vm: str
    vm_id: str
    source: str
    target: str
    reason: str
    kind: MoveKind
    state: MoveState
    detail: str | None
    reference: str | None
    started_at: datetime | None
    ended_at: datetime | None


class Moves(BaseModel):
    moves: list[PlanMoveOut]


class StaleMoves(Moves):
    model_config = ConfigDict(use_attribute_docstrings=True)

    losing_n_plus_one: list[str]
    """Hosts whose VMs could all restart elsewhere now, and not after the other moves."""
    unknown_n_plus_one: list[str]
    """Hosts for which that is undecided, because the search reached its limit."""


class PlanOut(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: int
    state: PlanState
    detail: str | None
    goal: Goal
    origin: PlanOrigin
    actor: str
    executor: Executor | None
    approved_by: str | None
    created_at: datetime
    approved_at: datetime | None
    finished_at: datetime | None
    moves: int
    progress: dict[MoveState, int]
    """The number of moves in each state."""
    before: FleetSummary
    after: FleetSummary
    status: PlanStatus
    """The solver's status."""
    objective: Objective
    value: float
    bound: float
    gap: float
    n_plus_one_result: FailoverResult | None = None
    """N+1 after the plan, as of planning time. Null if it was not checked."""


class PlanDetailOut(PlanOut):
    version: int
    request: dict[str, Any]
    limits: WaveLimits
    waves: list[list[PlanMoveOut]]
    blocked: dict[str, str]
    emptied: list[str]
    spares: list[str]
    notes: list[str]


def _build_plan_fields(connection: Connection, plan: StoredPlan) -> dict[str, Any]:
    counts = count_moves(connection, plan.id)
    plan_fields = plan.summary | {name: getattr(plan, name) for name in plan.__slots__}
    return plan_fields | {"progress": {state: counts[state] for state in get_args(MoveState)}}


def _read_plan_summary(service: Service, plan_id: int) -> PlanOut:
    with service.database.read() as connection:
        return PlanOut(**_build_plan_fields(connection, read_plan(connection, plan_id)))


@router.post("/v1/plans", status_code=202)
def submit_plan(body: PlanIn, service: ServiceDependency, caller: PlanRunner) -> JobOut:
    """Queue a planning job; its result has the plan's id as `plan`. No VM moves before approval."""
    request = RebalanceRequest(
        hosts=tuple(body.hosts),
        closed_hosts=frozenset(body.closed_hosts),
        limits=WaveLimits(**body.limits.model_dump()),
        **body.model_dump(exclude={"hosts", "closed_hosts", "limits"}),
    )
    return build_job_view(request_plan(service, request, caller.actor))


@router.get("/v1/plans")
def list_plans(
    service: ServiceDependency,
    caller: Operator,
    page: Pagination,
    state: PlanState | None = None,
    goal: Goal | None = None,
    origin: PlanOrigin | None = None,
) -> Page[PlanOut]:
    """List plans, newest first."""
    query = apply_filters(select(plans), state=state, goal=goal, origin=origin)
    with service.database.read() as connection:

        def build_item(row: Any) -> PlanOut:
            return PlanOut(**_build_plan_fields(connection, decode_plan_row(row)))

        return page.paginate_rows(connection, query, plans.c.id, build_item, descending=True)


@router.get("/v1/plans/{id}")
def read_whole_plan(id: RowId, service: ServiceDependency, caller: Operator) -> PlanDetailOut:
    """Return the plan with the keys of `corepair rebalance --json` and each move's state."""
    with service.database.read() as connection:
        plan = read_plan(connection, id)
        plan_fields = _build_plan_fields(connection, plan) | {
            "waves": group_by_wave(read_moves(connection, plan))
        }
    return PlanDetailOut.model_validate(plan_fields)


@router.get("/v1/plans/{id}/progress")
def read_plan_progress(id: RowId, service: ServiceDependency, caller: Operator) -> PlanOut:
    """Return the plan without its moves."""
    return _read_plan_summary(service, id)


@router.get("/v1/plans/{id}/stale-moves")
def list_stale_moves(id: RowId, service: ServiceDependency, caller: Operator) -> StaleMoves:
    """List the waiting moves that fail revalidation, each with the state that it would end in."""
    review = approval.review_plan(service, id)
    return StaleMoves(
        losing_n_plus_one=review.n_plus_one.lost,
        unknown_n_plus_one=review.n_plus_one.unknown,
        moves=[
            PlanMoveOut.model_validate(move).model_copy(
                update={"state": rejection.state, "detail": rejection.detail}
            )
            for move, rejection in review.stale.items()
        ],
    )


@router.post("/v1/plans/{id}/approve")
def approve_plan(
    id: RowId, service: ServiceDependency, caller: Admin, body: ApprovalIn | None = None
) -> PlanOut:
    """Cordon the plan's `hosts` and skip stale moves. Each move is revalidated when it starts."""
    body = body or ApprovalIn()
    approval.approve_plan(
        service, id, caller.actor, body.executor, body.allow_restarts, body.n_plus_one
    )
    return _read_plan_summary(service, id)


@router.post("/v1/plans/{id}/pause")
def pause_plan(id: RowId, service: ServiceDependency, caller: Admin) -> PlanOut:
    """Start no further moves. Running moves continue."""
    approval.pause_plan(service, id, caller.actor)
    return _read_plan_summary(service, id)


@router.post("/v1/plans/{id}/resume")
def resume_plan(id: RowId, service: ServiceDependency, caller: Admin) -> PlanOut:
    approval.resume_plan(service, id, caller.actor)
    return _read_plan_summary(service, id)


@router.post("/v1/plans/{id}/cancel")
def cancel_plan(id: RowId, service: ServiceDependency, caller: Admin) -> PlanOut:
    """Reject a proposal, or stop a plan and remove its cordons. Running moves continue."""
    approval.cancel_plan(service, id, caller.actor)
    return _read_plan_summary(service, id)


@router.post("/v1/plans/{id}/moves")
def start_plan_moves(
    id: RowId, service: ServiceDependency, caller: PlanRunner, body: StartIn | None = None
) -> Moves:
    """For a manual plan: reserve the targets of the next moves, and list all running moves.

    Execute them and report each outcome. The list is empty once the plan has ended.
    """
    moves = execution.start_manual_moves(service, id, (body or StartIn()).limit, caller.actor)
    return Moves(moves=list(map(PlanMoveOut.model_validate, moves)))


@router.put("/v1/plans/{id}/moves/{position}")
def report_plan_move(
    id: RowId, position: RowId, body: OutcomeIn, service: ServiceDependency, caller: PlanRunner
) -> PlanMoveOut:
    """For a manual plan: report that the VM is on its target (`done`) or its source (`failed`)."""
    failure = None if body.state == "done" else body.detail or "it was reported as failed"
    return PlanMoveOut.model_validate(
        execution.report_move(service, id, position, failure, caller.actor)
    )
