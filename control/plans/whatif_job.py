"""The `whatif` job: runs a query on a posted fleet, or on the live fleet when the job starts."""

from typing import Any

from corepair.control.jobs.context import JobContext
from corepair.control.plans.whatif import build_live_subject
from corepair.formats.fleet_file import parse_fleet, parse_fleet_document
from corepair.formats.fleet_prefix import check_first_entries
from corepair.reports.serialization import serialize_report
from corepair.reports.whatif.queries import QUERY_TYPES, QueryContext

POSTED_FLEET_TITLE = "The posted fleet"


def run_whatif_job(job: JobContext) -> dict[str, Any]:
    parameters = dict(job.parameters)
    query_type, posted_fleet = QUERY_TYPES[parameters.pop("question")], parameters.pop("input")
    if posted_fleet is None:
        context = build_live_subject(job.service)
    elif isinstance(posted_fleet, str):
        data = posted_fleet.encode()
        check_first_entries(data, "fleet")
        context = QueryContext(parse_fleet(data, "fleet"), POSTED_FLEET_TITLE)
    else:
        context = QueryContext(parse_fleet_document(posted_fleet, "fleet"), POSTED_FLEET_TITLE)
    report = query_type(**parameters).build_report(
        context, lambda stage, fraction: job.report_progress(fraction, stage)
    )
    return {"report": serialize_report(report)}
