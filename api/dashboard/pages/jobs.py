"""The job page, which refreshes until the job ends and then shows its plan or report."""

from starlette.responses import Response

from corepair.api.dashboard.context import DashboardRequestContext
from corepair.api.routes.jobs import cancel_job
from corepair.control.jobs.records import read_job
from corepair.reports.serialization import deserialize_report


def show_job(context: DashboardRequestContext) -> Response:
    with context.service.database.read() as connection:
        record = read_job(connection, context.get_row_id())
    result = record.result or {}
    if result.get("plan"):
        return context.redirect_to("plan", id=result["plan"])
    if "report" in result:
        report = deserialize_report(result["report"])
        return context.render_page("report.html", report=report, section="whatif")
    response = context.render_page("job.html", job=record)
    if not record.finished:
        response.headers["Refresh"] = "1"
    return response


def submit_job_cancellation(context: DashboardRequestContext) -> Response:
    return context.redirect_to(
        "job", id=cancel_job(context.get_row_id(), context.service, context.caller).id
    )
