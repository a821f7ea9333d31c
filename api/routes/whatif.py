"""Read-only what-if analyses of the live fleet or of a fleet in the request."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Depends, Query, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from corepair.api.fields import Name, RequestBody, StrictBool, build_examples_config
from corepair.api.routes.jobs import JobOut, RowId, build_job_view, read_one_job
from corepair.api.routing import Operator, ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.plans.whatif import submit_whatif_query
from corepair.control.service import Service
from corepair.formats.planning import MAX_ENTRIES
from corepair.reports.html_page import build_content_security_policy
from corepair.reports.output import MEDIA_TYPES, render_report
from corepair.reports.report import Report
from corepair.reports.serialization import deserialize_report, serialize_report
from corepair.reports.whatif import queries

router = create_router(
    "Planning",
    prefix="/v1/whatif",
    responses={
        200: {
            "description": "The report. Its JSON is that of `corepair whatif --json`.",
            "content": {"text/csv": {}, "text/html": {}},
        },
        202: {"model": JobOut, "description": "Not finished. `Location` names the report."},
    },
)

Planner = Annotated[Principal, allow_roles("admin", "reader", "scheduler", large_body=True)]
StrictInteger = Annotated[int, Field(strict=True)]
StrictNumber = Annotated[float, Field(strict=True)]
Entries = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_ENTRIES)]

_EXAMPLE_FLEET = {
    "hosts": [{"name": "cmp", "count": 3, "cores": 8, "memory_mb": 65536, "boundary": "vm"}],
    "vms": [{"name": "web", "count": 6, "tenant": "acme", "vcpus": 3, "memory_mb": 4096}],
}


class AnalysisIn(RequestBody):
    fleet: dict[str, Any] | str | None = None
    """A fleet file, as an object or as its JSON or YAML text. Without it, the live fleet."""
    time_limit: StrictNumber = queries.Query.time_limit
    """The solvers' time limit in seconds."""


class FitIn(AnalysisIn):
    model_config = build_examples_config(
        {"vms": [{"vcpus": 2, "memory_mb": 4096, "boundary": "vm"}]}
    )

    vms: Entries
    """One set of VMs, as fleet-file entries. Only `vcpus` and `memory_mb` are required."""
    rebalance: StrictBool = False
    """Also plan migrations, and count again after them."""


class ThroughputIn(AnalysisIn):
    model_config = build_examples_config({"workload": "database", "fleet": _EXAMPLE_FLEET})

    workload: Name = queries.ThroughputQuery.workload
    """compute, database, wakeful or vector."""
    utilization: StrictNumber = queries.ThroughputQuery.utilization
    """From 0 to 1. Applies to VMs without their own `utilization`."""


class CompareIn(ThroughputIn):
    model_config = build_examples_config({"price_per_host": 14000, "fleet": _EXAMPLE_FLEET})

    price_per_host: StrictNumber | None = None


class FailureIn(AnalysisIn):
    model_config = build_examples_config({"k": 2})

    k: StrictInteger = queries.FailureQuery.k
    """The number of hosts or racks that fail simultaneously."""
    scope: Literal["host", "rack"] = queries.FailureQuery.scope


class GrowIn(AnalysisIn):
    model_config = build_examples_config({"percent": 3, "months": 12})

    percent: StrictNumber = 0
    """Monthly growth of the VM count in percent, compounded."""
    vms_per_month: StrictInteger = 0
    months: StrictInteger = queries.GrowQuery.months
    models: Entries | None = None
    """Host entries as in a fleet file, each with a `price`. Defaults to the most common host."""


class ModesIn(AnalysisIn):
    model_config = build_examples_config({"fleet": _EXAMPLE_FLEET})


class AdviseIn(ThroughputIn):
    sockets: StrictInteger = queries.AdviseQuery.sockets
    """Sockets per host."""


class ScenariosIn(CompareIn):
    model_config = build_examples_config(
        {"scenarios": [{"name": "denser", "changes": [{"set_hosts": {"cpu_ratio": 2}}]}]}
    )

    scenarios: Entries
    """Each with a `name` and its `changes`."""


class _ReportResponder:
    def __init__(
        self,
        format: Annotated[
            Literal["json", "csv", "html", "report"],
            Query(description="`report` is JSON that includes the tables and charts."),
        ] = "json",
        table: Annotated[Name | None, Query(description="The table to return as CSV.")] = None,
        wait: Annotated[float, Query(ge=0, le=30, description="Seconds to wait for a job.")] = 0,
    ) -> None:
        self.format, self.table, self.wait = format, table, wait

    def build_report_response(self, report: Report) -> Response:
        if self.format == "report":
            body = msgspec.json.encode(serialize_report(report))
            return Response(body, media_type=MEDIA_TYPES["json"])
        return Response(
            render_report(report, self.format, self.table),
            media_type=MEDIA_TYPES[self.format],
            headers={"Content-Security-Policy": build_content_security_policy()},
        )

    async def build_job_response(self, job: JobOut) -> Response:
        if job.state in ("queued", "running"):
            headers = {"Location": f"{router.prefix}/reports/{job.id}"}
            return Response(job.model_dump_json(), 202, headers, MEDIA_TYPES["json"])
        if job.result is None:
            raise Problem("no_report", job.error or f"job {job.id} was cancelled")
        return await run_in_threadpool(
            self.build_report_response, deserialize_report(job.result["report"])
        )


ReportResponder = Annotated[_ReportResponder, Depends()]


@router.get("/reports/{id}")
async def read_whatif_report(
    id: RowId, service: ServiceDependency, caller: Operator, responder: ReportResponder
) -> Response:
    """Return the report of a what-if job, for as long as the job is retained."""
    job = await read_one_job(id, service, caller, responder.wait)
    if job.kind != "whatif":
        raise build_not_found_error("what-if report", str(id))
    return await responder.build_job_response(job)


def _start_analysis(
    service: Service, caller: Principal, name: str, body: AnalysisIn, responder: _ReportResponder
) -> Response | JobOut:
    result = submit_whatif_query(
        service, caller.actor, name, body.model_dump(exclude={"fleet"}), body.fleet
    )
    return (
        responder.build_report_response(result)
        if isinstance(result, Report)
        else build_job_view(result)
    )


def _add_route(name: str, model: type[AnalysisIn]) -> None:
    async def run_analysis(
        body: AnalysisIn, service: ServiceDependency, caller: Planner, responder: ReportResponder
    ) -> Response:
        result = await run_in_threadpool(_start_analysis, service, caller, name, body, responder)
        if isinstance(result, Response):
            return result
        if responder.wait:
            result = await read_one_job(result.id, service, caller, responder.wait)
        return await responder.build_job_response(result)

    run_analysis.__annotations__["body"] = model
    description = queries.QUERY_TYPES[name].__doc__
    router.post(f"/{name}", name=f"ask_{name}", description=description)(run_analysis)


REQUEST_MODELS: Mapping[str, type[AnalysisIn]] = {
    "fit": FitIn,
    "compare": CompareIn,
    "failure": FailureIn,
    "grow": GrowIn,
    "modes": ModesIn,
    "advise": AdviseIn,
    "throughput": ThroughputIn,
    "scenarios": ScenariosIn,
}
for _name, _model in REQUEST_MODELS.items():
    _add_route(_name, _model)
