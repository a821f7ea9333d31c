"""`corepair whatif`: planning questions about a fleet file or the live fleet."""

import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from corepair.cli.client import connect_to_service
from corepair.cli.fleet_source import FleetSource, add_fleet_source_options
from corepair.cli.options import drop_unset_options
from corepair.cli.output import show_progress
from corepair.cli.parsing import Group
from corepair.cli.report_output import ReportOutput, add_report_options
from corepair.formats.documents import load_document, read_file
from corepair.formats.planning import parse_section
from corepair.placement.errors import InputError
from corepair.placement.model import BOUNDARIES
from corepair.placement.throughput import WORKLOADS
from corepair.reports.report import Report
from corepair.reports.whatif import queries

_MIX_ENTRY = re.compile(r"(?:(\d{1,9})x)?(\d{1,9}):(\d{1,12})(?::(\w+))?", re.IGNORECASE)
_MIX_ENTRY_KEYS = ("count", "vcpus", "memory_mb", "boundary")

_Callback = Callable[..., int]

command = Group("whatif", subcommand_metavar="QUESTION [ARGS]...")


def _make_number_option(
    name: str, number_type: type, help_text: str
) -> Callable[[_Callback], _Callback]:
    return click.option(name, type=number_type, metavar="N", help=help_text)


def _register_question(name: str, **attributes: Any) -> Callable[[_Callback], click.Command]:
    """Register a subcommand with the options that its question class inherits."""
    question_type = queries.QUERY_TYPES[name]

    def register_callback(callback: _Callback) -> click.Command:
        decorators: list[Callable[[_Callback], _Callback]] = [add_fleet_source_options]
        if issubclass(question_type, queries.ThroughputQuery):
            decorators += [_workload_option, _utilization_option]
        if issubclass(question_type, queries.CompareQuery):
            decorators.append(_price_per_host_option)
        for decorator in reversed([*decorators, _time_limit_option, add_report_options]):
            callback = decorator(callback)
        subcommand: click.Command = command.command(name, help=question_type.__doc__, **attributes)(
            callback
        )
        return subcommand

    return register_callback


_time_limit_option = _make_number_option("--time-limit", float, "seconds to search (default: 10)")
_utilization_option = _make_number_option(
    "--utilization", float, "of VMs that state none (default: 1)"
)
_price_per_host_option = _make_number_option(
    "--price-per-host", float, "in any currency, for any period"
)
_workload_option = click.option(
    "--workload", type=click.Choice(WORKLOADS, case_sensitive=False), help="default: compute"
)


@_register_question("fit")
@_make_number_option("--vcpus", int, "of the VM")
@_make_number_option("--memory-mb", int, "of the VM")
@click.option(
    "--boundary",
    type=click.Choice(BOUNDARIES, case_sensitive=False),
    help="default: the tenant's tier",
)
@click.option("--tenant", help="the owner of the VMs (default: one new tenant)")
@click.option("--group", "groups", multiple=True, help="a group that they join")
@click.option("--zone", help="the zone that they need")
@click.option("--trait", "traits", multiple=True, help="a trait that they need")
@click.option("--paired", is_flag=True, help="guests see virtual siblings")
@click.option("--dedicated", is_flag=True, help="on dedicated cores")
@click.option(
    "--mix",
    metavar="MIX",
    help="one set of VMs, as COUNTxVCPUS:MB[:BOUNDARY],... or a file that lists vms",
)
@click.option(
    "--rebalance/--no-rebalance",
    default=None,
    help="count after migrations too (default: yes, except with --json or --csv)",
)
def run_fit(
    source: FleetSource,
    output: ReportOutput,
    time_limit: float | None,
    mix: str | None,
    rebalance: bool | None,
    groups: tuple[str, ...],
    traits: tuple[str, ...],
    paired: bool,
    dedicated: bool,
    **vm_keys: Any,
) -> int:
    vm_defaults = drop_unset_options(
        **vm_keys,
        group=list(groups) or None,
        traits=list(traits) or None,
        paired=paired or None,
        dedicated=dedicated or None,
    )
    vms = _build_vm_entries(vm_defaults, mix)
    if rebalance is None:
        rebalance = not (output.json or output.csv)
    return _run_question(
        "fit", source, output, mix, vms=vms, rebalance=rebalance, time_limit=time_limit
    )


@_register_question("compare")
def run_compare(**options: Any) -> int:
    return _run_question("compare", **options)


@_register_question("failure", exclusive=("hosts", "racks"))
@click.option("--hosts", "-k", type=int, metavar="K", help="that fail (default: 1)")
@click.option("--racks", type=int, is_flag=False, flag_value=1, metavar="[K]", help="that fail")
def run_failure(hosts: int | None, racks: int | None, **options: Any) -> int:
    if racks is None:
        return _run_question("failure", k=hosts, **options)
    return _run_question("failure", k=racks, scope="rack", **options)


@_register_question("grow")
@_make_number_option("--percent", float, "more VMs each month, compounded")
@_make_number_option("--vms-per-month", int, "more VMs each month")
@_make_number_option("--months", int, "the planning horizon (default: 24)")
@click.option("--models", "models_path", metavar="FILE", help="hosts to choose from, with prices")
def run_grow(models_path: str | None, **options: Any) -> int:
    models = None if models_path is None else _read_entries(models_path, "models")
    return _run_question("grow", input_path=models_path, models=models, **options)


@_register_question("modes")
def run_modes(**options: Any) -> int:
    return _run_question("modes", **options)


@_register_question("advise")
@_make_number_option("--sockets", int, "in each host (default: 2)")
def run_advise(**options: Any) -> int:
    return _run_question("advise", **options)


@_register_question("throughput")
def run_throughput(**options: Any) -> int:
    return _run_question("throughput", **options)


@_register_question("scenarios")
@click.argument("scenarios_path", metavar="SCENARIOS", help="a scenario file")
def run_scenarios(scenarios_path: str, **options: Any) -> int:
    scenarios = _read_entries(scenarios_path, "scenarios")
    return _run_question("scenarios", input_path=scenarios_path, scenarios=scenarios, **options)


def _read_entries(path: str, key: str) -> list[Any]:
    return parse_section(load_document(read_file(path), path), key, path)


def _build_vm_entries(vm_defaults: dict[str, Any], mix: str | None) -> list[Any]:
    """`vm_defaults` apply to every entry of `mix` that does not override them."""
    size_keys = vm_defaults.keys() & {"vcpus", "memory_mb"}
    if len(size_keys) != (2 if mix is None else 0):
        raise InputError("describe the VM with --vcpus and --memory-mb, or give only a --mix")
    if mix is None:
        return [vm_defaults]
    matches = [_MIX_ENTRY.fullmatch(part.strip()) for part in mix.split(",")]
    if all(matches):
        entries = [
            drop_unset_options(**dict(zip(_MIX_ENTRY_KEYS, match.groups(), strict=True)))
            for match in filter(None, matches)
        ]
    elif Path(mix).exists():
        entries = _read_entries(mix, "vms")
    else:
        raise InputError(f"--mix {mix} is no file, and no list like 3x1:2048,1x4:8192")
    return [vm_defaults | entry if isinstance(entry, dict) else entry for entry in entries]


def _run_question(
    name: str,
    source: FleetSource,
    output: ReportOutput,
    input_path: str | None = None,
    **question_fields: Any,
) -> int:
    """`input_path` is a further input file, which no report may overwrite."""
    output.resolve_targets([path for path in (source.path, input_path) if path])
    question = queries.QUERY_TYPES[name](**drop_unset_options(**question_fields))
    if source.path is None:
        return output.write_report(_request_report(source.server_url, name, question))
    query_context = queries.QueryContext(source.load_fleet(), Path(source.path).name)
    with show_progress("answering") as update_progress:
        report = question.build_report(query_context, update_progress)
    return output.write_report(report)


def _request_report(server_url: str | None, name: str, question: queries.Query) -> Report:
    from corepair.reports.serialization import deserialize_report, to_json_types

    client = connect_to_service(server_url)
    response = client.post(
        f"/v1/whatif/{name}", to_json_types(asdict(question)), format="report", wait=0
    )
    is_job = "state" in response
    return deserialize_report(client.wait_for_job(response)["report"] if is_job else response)
