"""Billing reports, reconciliation and closed periods."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from corepair.api.fields import ExactDecimal, Name, RequestBody, build_examples_config
from corepair.api.pagination import Page, Pagination
from corepair.api.routing import Admin, Operator, ServiceDependency, allow_roles, create_router
from corepair.api.tenancy import TenantQuery, Viewer, resolve_tenant
from corepair.control.auth.tokens import Principal
from corepair.control.billing import closing
from corepair.control.billing.periods import load_closed_periods
from corepair.control.billing.reconcile import TOLERANCE_HOURS, fetch_nova_bill
from corepair.control.billing.rendering import Bill, ReportRequest
from corepair.control.billing.report import clip_period_to_now, resolve_period, resolve_zone
from corepair.control.billing.report_pool import ReportPool
from corepair.control.billing.times import Period
from corepair.control.service import Service
from corepair.reports.html_page import build_content_security_policy
from corepair.reports.output import MEDIA_TYPES, OutputFormat
from corepair.reports.statement import ClosedPeriod, Reconciliation, Statement

router = create_router("Billing")

SMALL_BILL_BYTES = 50_000

_NON_JSON_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {kind: {"schema": {"type": "string"}} for kind in ("text/csv", "text/html")}}
}
_BILL_REQUEST_BODY = {
    "required": True,
    "content": {"text/csv": {"schema": {"type": "string", "examples": ["vm,hours\nmail,744\n"]}}},
}
Tolerance = Annotated[float, Query(ge=0, le=1_000_000, allow_inf_nan=False)]


def _parse_report_query(
    service: ServiceDependency,
    start: Annotated[
        str | None,
        Query(
            max_length=100,
            description="Such as 2026-03, 2026-03-04 or 2026-03-04T12:30:00Z. "
            "By default, the start of the month.",
            examples=["2026-03"],
        ),
    ] = None,
    end: Annotated[str | None, Query(max_length=100, description="Exclusive.")] = None,
    zone: Annotated[Name | None, Query(description="For times with no offset.")] = None,
    format: OutputFormat = "json",
    table: Annotated[Name | None, Query(description="The table to return as CSV.")] = None,
) -> ReportRequest:
    return ReportRequest(
        resolve_period(service, start, end, zone), resolve_zone(service, zone), format, table
    )


ReportQuery = Annotated[ReportRequest, Depends(_parse_report_query)]


def _build_report_response(query: ReportRequest, body: bytes) -> Response:
    headers = {"Content-Security-Policy": build_content_security_policy()}
    return Response(body, media_type=MEDIA_TYPES[query.format], headers=headers)


@router.get("/v1/reports/billing", response_model=Statement, responses=_NON_JSON_RESPONSES)
def read_billing_report(
    service: ServiceDependency,
    caller: Viewer,
    query: ReportQuery,
    tenant: TenantQuery = None,
    vms: Annotated[bool, Query(description="Add a line for each VM.")] = False,
    core_hour_cost: ExactDecimal | None = None,
) -> Response:
    """Report charges, costs and usage. A tenant gets only its own rows, without host names."""
    tenant = resolve_tenant(caller, tenant)
    operation = partial(
        query.render_statement,
        tenant=tenant,
        for_operator=caller.tenant is None,
        with_vms=vms,
        core_hour_cost=core_hour_cost,
    )
    body = service.get_singleton(ReportPool).run_report(
        operation, query.period, tenant, requester=caller.tenant
    )
    return _build_report_response(query, body)


def _run_reconciliation(
    service: Service, query: ReportRequest, bill: Bill, source: str, tolerance_hours: float
) -> Response:
    operation = partial(
        query.render_reconciliation, bill=bill, source=source, tolerance_hours=tolerance_hours
    )
    # NUL bytes indicate a workbook or gzip file, whose decompressed size is unknown.
    is_large = isinstance(bill, bytes) and (len(bill) > SMALL_BILL_BYTES or b"\0" in bill)
    return _build_report_response(
        query, service.get_singleton(ReportPool).run_report(operation, query.period, large=is_large)
    )


@router.post(
    "/v1/reports/billing/reconciliation",
    response_model=Reconciliation,
    responses=_NON_JSON_RESPONSES,
    openapi_extra={"requestBody": _BILL_REQUEST_BODY},
)
async def reconcile_bill(
    request: Request,
    service: ServiceDependency,
    caller: Annotated[Principal, allow_roles("admin", "reader", large_body=True)],
    query: ReportQuery,
    tolerance_hours: Tolerance = TOLERANCE_HOURS,
    source: Annotated[Name, Query(description="The file's name, for messages.")] = "the bill",
) -> Response:
    """Compare a bill, sent as CSV or a workbook, with the ledger. Nothing is stored."""
    bill = await request.body()
    return await run_in_threadpool(
        _run_reconciliation, service, query, bill, source, tolerance_hours
    )


@router.get(
    "/v1/reports/billing/reconciliation/nova",
    response_model=Reconciliation,
    responses=_NON_JSON_RESPONSES,
)
def reconcile_nova_usage(
    service: ServiceDependency,
    caller: Operator,
    query: ReportQuery,
    tolerance_hours: Tolerance = TOLERANCE_HOURS,
) -> Response:
    """Compare Nova's tenant usage with the ledger."""
    query = replace(query, period=clip_period_to_now(service, query.period))
    bill = fetch_nova_bill(service, query.period)
    return _run_reconciliation(service, query, bill, "Nova's tenant usage", tolerance_hours)


@router.get("/v1/billing/periods")
def list_closed_periods(
    service: ServiceDependency, caller: Viewer, page: Pagination
) -> Page[ClosedPeriod]:
    """List closed billing periods, oldest first."""
    with service.database.read() as connection:
        periods = {
            period.summary.start: period.summary for period in load_closed_periods(connection)
        }
    return page.paginate_names(periods, periods.__getitem__)


class PeriodIn(RequestBody):
    model_config = build_examples_config({"start": "2026-03-01", "end": "2026-04-01"})

    start: Name
    end: Name | None = None
    """Required unless `start` is a month, such as 2026-03."""
    zone: Name | None = None


@router.post("/v1/billing/periods", status_code=201, responses={200: {"model": ClosedPeriod}})
def close_period(
    body: PeriodIn, response: Response, service: ServiceDependency, caller: Admin
) -> ClosedPeriod:
    """Make a period's figures immutable. Closing the same period again returns 200."""
    period = resolve_period(service, body.start, body.end, body.zone, until_now=False)
    operation = partial(closing.close_period, period=period, actor=caller.actor)
    # Closing also computes the adjustments to earlier periods, so it reads from time 0.
    closed, is_new = service.get_singleton(ReportPool).run_report(operation, Period(0, period.end))
    response.status_code = 201 if is_new else 200
    return closed.summary
