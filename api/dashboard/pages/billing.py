"""The billing report for a period. A tenant sees only its own."""

from dataclasses import replace
from functools import partial

from starlette.responses import Response

from corepair.api.dashboard.background_reports import BackgroundReports
from corepair.api.dashboard.context import (
    CLIENT_ERRORS,
    PAGE_SIZE,
    DashboardRequestContext,
    describe_client_error,
)
from corepair.api.tenancy import resolve_tenant
from corepair.control.billing.report import build_statement, resolve_period
from corepair.control.billing.report_pool import ReportPool
from corepair.reports.billing import build_statement_report
from corepair.reports.output import MEDIA_TYPES, render_report
from corepair.reports.report import Part, Report, Table


def _build_report(context: DashboardRequestContext, *, as_csv: bool) -> Report:
    tenant = resolve_tenant(context.caller, context.get_optional_name("tenant"))
    period = resolve_period(
        context.service, context.get_optional_name("start"), context.get_optional_name("end")
    )
    operation = partial(
        build_statement,
        period=period,
        tenant=tenant,
        for_operator=context.caller.tenant is None,
        with_vms=tenant is not None,
    )
    statement = context.service.get_singleton(ReportPool).run_report(
        operation, period, tenant, requester=context.caller.tenant
    )
    return build_statement_report(statement, all_columns=as_csv)


def _truncate_table(part: Part) -> Part:
    if not isinstance(part, Table) or len(part.rows) <= PAGE_SIZE:
        return part
    title = f"{part.title} (the first {PAGE_SIZE} of {len(part.rows):,}; the CSV has all)"
    return replace(part, title=title, rows=part.rows[:PAGE_SIZE])


def show_billing_report(context: DashboardRequestContext) -> Response:
    key = context.caller.tenant, *map(context.get_text, ("tenant", "start", "end"))
    try:
        report = context.service.get_singleton(BackgroundReports).poll_report(
            key, lambda: _build_report(context, as_csv=False)
        )
    except CLIENT_ERRORS as error:
        status, error_message = describe_client_error(error)
        return context.render_page("billing.html", status, report=None, error_message=error_message)
    if report is None:
        response = context.render_page("billing.html", 202, report=None, error_message=None)
        response.headers["Refresh"] = "0"
        return response
    return context.render_page(
        "billing.html",
        report=replace(report, parts=list(map(_truncate_table, report.parts))),
        tables=[part for part in report.parts if isinstance(part, Table) and part.rows],
        error_message=None,
    )


def download_billing_csv(context: DashboardRequestContext) -> Response:
    content = render_report(
        _build_report(context, as_csv=True), "csv", context.get_optional_name("table")
    )
    headers = {"Content-Disposition": 'attachment; filename="billing.csv"'}
    return Response(content, headers=headers, media_type=MEDIA_TYPES["csv"])
