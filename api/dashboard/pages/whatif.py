"""Forms for what-if analyses of the live fleet."""

from collections.abc import Callable, Mapping
from typing import Any

from starlette.responses import Response

from corepair.api.dashboard.context import (
    CLIENT_ERRORS,
    DashboardRequestContext,
    describe_client_error,
)
from corepair.api.routes import whatif as bodies
from corepair.control.plans.whatif import submit_whatif_query
from corepair.formats.documents import load_document
from corepair.formats.planning import parse_section
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import BOUNDARIES
from corepair.placement.throughput import WORKLOADS
from corepair.reports.report import Report


def _omit_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _parse_list_field(context: DashboardRequestContext, field: str) -> list[Any] | None:
    text = str(context.fields.get(field, ""))
    return (
        parse_section(load_document(text.encode(), field), field, field) if text.strip() else None
    )


def _parse_workload_fields(context: DashboardRequestContext) -> dict[str, Any]:
    percent = context.get_float("utilization")
    return _omit_none(workload=context.get_text("workload"), utilization=percent and percent / 100)


def _parse_workload_and_price_fields(context: DashboardRequestContext) -> dict[str, Any]:
    return _parse_workload_fields(context) | _omit_none(
        price_per_host=context.get_float("price_per_host")
    )


def _parse_fit_form(context: DashboardRequestContext) -> bodies.AnalysisIn:
    sizes = _omit_none(
        vcpus=context.get_integer("vcpus"), memory_mb=context.get_integer("memory_mb")
    )
    vm = sizes | _omit_none(
        boundary=context.get_text("boundary"), tenant=context.get_text("tenant")
    )
    return bodies.FitIn(vms=[vm], rebalance="rebalance" in context.fields)


def _parse_grow_form(context: DashboardRequestContext) -> bodies.AnalysisIn:
    growth = _omit_none(percent=context.get_float("percent"), months=context.get_integer("months"))
    return bodies.GrowIn(**growth, models=_parse_list_field(context, "models"))


_FORM_PARSERS: Mapping[str, Callable[[DashboardRequestContext], bodies.AnalysisIn]] = {
    "fit": _parse_fit_form,
    "compare": lambda context: bodies.CompareIn(**_parse_workload_and_price_fields(context)),
    "failure": lambda context: bodies.FailureIn(
        **_omit_none(k=context.get_integer("k"), scope=context.get_text("scope"))
    ),
    "grow": _parse_grow_form,
    "modes": lambda _: bodies.ModesIn(),
    "advise": lambda context: bodies.AdviseIn(**_parse_workload_fields(context)),
    "throughput": lambda context: bodies.ThroughputIn(**_parse_workload_fields(context)),
    "scenarios": lambda context: bodies.ScenariosIn(
        scenarios=_parse_list_field(context, "scenarios") or [],
        **_parse_workload_and_price_fields(context),
    ),
}


def _render_form(
    context: DashboardRequestContext,
    status: int = 200,
    report: Report | None = None,
    error_message: str | None = None,
) -> Response:
    query_name = context.get_text("question")
    return context.render_page(
        "whatif.html",
        status,
        query_name=query_name if query_name in _FORM_PARSERS else "fit",
        report=report,
        error_message=error_message,
        boundaries=BOUNDARIES,
        workloads=list(WORKLOADS),
    )


def show_whatif_form(context: DashboardRequestContext) -> Response:
    return _render_form(context)


def submit_whatif_form(context: DashboardRequestContext) -> Response:
    if (name := context.get_name("question")) not in _FORM_PARSERS:
        raise InputError(format_unknown_name("question", name, _FORM_PARSERS))
    context.require_permission(f"ask_{name}")
    try:
        parameters = _FORM_PARSERS[name](context).model_dump(exclude={"fleet"})
        result = submit_whatif_query(context.service, context.caller.actor, name, parameters)
    except CLIENT_ERRORS as error:
        status, error_message = describe_client_error(error)
        return _render_form(context, status, error_message=error_message)
    return (
        _render_form(context, report=result)
        if isinstance(result, Report)
        else context.redirect_to("job", id=result.id)
    )
