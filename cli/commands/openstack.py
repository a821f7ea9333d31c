"""`corepair openstack`: inspect a cloud, check its configuration, sync it and adopt its hosts."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import click

from corepair.cli.adoption import adopt_hosts
from corepair.cli.client import OperatorClient, RequestError, quote_path_segment
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS, print_json, show_progress
from corepair.cli.records import print_records
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import BOUNDARIES, DEFAULT_TIER, Boundary, HostBoundary

command = ServiceGroup("openstack", default_action="status")

_os_cloud_option = click.option(
    "--os-cloud", metavar="NAME", help="in clouds.yaml (default: the OS_* variables)"
)


@command.command("status")
@click.pass_obj
def show_status(service: ServiceContext) -> None:
    """show the state of the service's sync with its cloud"""
    service.print_record(service.client.get("/v1/openstack/status"))


@command.command("doctor")
@click.option("--nova-conf", metavar="FILE", type=Path, help="the scheduler's nova.conf")
@_os_cloud_option
@click.pass_obj
def run_diagnostics(service: ServiceContext, nova_conf: Path | None, os_cloud: str | None) -> int:
    """check the cloud, and also nova.conf and the service if they are named"""
    from corepair.control.openstack.diagnostics import doctor
    from corepair.control.openstack.nova import client as nova_client

    checks: list[doctor.Check] = []
    nova_conf_text = ""
    if nova_conf:
        nova_conf_text = nova_conf.read_text("utf-8", "replace")
        checks += doctor.check_nova_conf(nova_conf_text)
    with show_progress("reading the cloud"):
        try:
            checks += doctor.check_cloud(nova_client.connect_to_cloud(os_cloud), nova_conf_text)
        except nova_client.CloudError as error:
            checks.append(doctor.Check("access", "error", str(error)))
    if service.server_url or os.environ.get("COREPAIR_SERVER"):
        try:
            checks += doctor.check_service(service.client.get("/v1/openstack/status"))
        except RequestError as error:
            checks.append(doctor.Check("service", "error", str(error)))
    is_healthy = all(check.level != "error" for check in checks)
    if service.json_output:
        print_json({"healthy": is_healthy, "checks": list(map(asdict, checks))})
    else:
        print_records(map(asdict, checks), "level name detail")
    return EXIT_SUCCESS if is_healthy else EXIT_INCOMPLETE


@command.command("export")
@click.option("--output", metavar="FLEET", type=Path, required=True)
@click.option(
    "--boundary",
    type=click.Choice(get_args(HostBoundary)),
    default="vm",
    help="what hosts with SMT would provide (default: vm, which is core scheduling)",
)
@click.option(
    "--vm-boundary",
    type=click.Choice(BOUNDARIES),
    default=DEFAULT_TIER,
    help=f"that of servers whose flavor and hints name none (default: {DEFAULT_TIER})",
)
@_os_cloud_option
@click.pass_obj
def export_cloud(
    service: ServiceContext,
    output: Path,
    boundary: HostBoundary,
    vm_boundary: Boundary,
    os_cloud: str | None,
) -> int:
    """write the cloud as a fleet file, without changing the cloud"""
    from corepair.control.openstack.export import export_fleet
    from corepair.control.openstack.nova import client as nova_client
    from corepair.formats.fleet_file import write_fleet

    with show_progress("reading the cloud"):
        export = export_fleet(nova_client.connect_to_cloud(os_cloud), boundary, vm_boundary)
    write_fleet(export.fleet, output)
    counts = {key: len(getattr(export.fleet, key)) for key in ("hosts", "vms", "groups")}
    for note in export.notes:
        print(f"corepair: {note}", file=sys.stderr)
    service.print_result(
        counts | {"complete": export.complete, "notes": export.notes},
        "Wrote {hosts:,} hosts, {vms:,} VMs and {groups:,} groups".format(**counts)
        + f" to {output}.",
        f"It takes hosts with SMT to provide the {boundary} boundary, and servers that "
        f"name none to need {vm_boundary}.",
    )
    return EXIT_SUCCESS if export.complete else EXIT_INCOMPLETE


@command.command("sync")
@click.option("--changes", is_flag=True, help="read only what changed")
@click.pass_obj
def sync_cloud(service: ServiceContext, changes: bool) -> int:
    """have the service read Nova now"""
    job = service.client.post("/v1/openstack/syncs", {"full": not changes})
    report = service.client.wait_for_job(job)
    summary = (
        "{hosts:,} hosts; {servers_read:,} servers read, {vms_changed:,} VMs changed and "
        "{vms_released:,} released."
    )
    service.print_result(report, summary.format(**report), *report["notes"])
    return EXIT_SUCCESS if report["complete"] else EXIT_INCOMPLETE


@command.command("aggregates")
@click.pass_obj
def list_aggregates(service: ServiceContext) -> None:
    """list Nova's aggregates, and which of their hosts are adopted"""
    service.print_list(service.client.iter_items("/v1/openstack/aggregates"), "name hosts adopted")


@command.command("adopt")
@click.argument("aggregate")
@click.option("--dry-run", is_flag=True, help="only show the preview")
@click.option("--override", is_flag=True, help="adopt despite the preview's refusals")
@click.pass_obj
def adopt_aggregate(service: ServiceContext, aggregate: str, dry_run: bool, override: bool) -> int:
    """sync, preview the cost of isolation on an aggregate's hosts, and adopt all or none"""
    client = service.client
    client.wait_for_job(client.post("/v1/openstack/syncs", {"full": True}))
    return adopt_hosts(service, _get_aggregate_hosts(client, aggregate), dry_run, override)


@command.command("disown", exclusive=("aggregate", "all_hosts"))
@click.argument("aggregate", required=False)
@click.option("--all", "all_hosts", is_flag=True, help="every host that came from Nova")
@click.pass_obj
def disown_hosts(service: ServiceContext, aggregate: str | None, all_hosts: bool) -> None:
    """return hosts to Nova's own scheduling; their VMs keep running"""
    if aggregate is not None:
        names = _get_aggregate_hosts(service.client, aggregate)
    elif all_hosts:
        hosts = service.client.iter_items("/v1/hosts")
        names = [host["name"] for host in hosts if host["origin"] == "nova" and host["adopted"]]
    else:
        raise InputError("name an aggregate, or pass --all")
    for name in names:
        service.client.delete(f"/v1/hosts/{quote_path_segment(name)}/adoption")
    service.print_result({"disowned": names}, f"{len(names):,} hosts are now only observed.")


def _get_aggregate_hosts(client: OperatorClient, name: str) -> list[str]:
    aggregates = client.iter_items("/v1/openstack/aggregates")
    hosts_by_aggregate = {aggregate["name"]: aggregate["hosts"] for aggregate in aggregates}
    if name not in hosts_by_aggregate:
        raise InputError(format_unknown_name("or empty aggregate", name, hosts_by_aggregate))
    return list(hosts_by_aggregate[name])
