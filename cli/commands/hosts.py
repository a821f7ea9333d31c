"""`corepair hosts`: the service's hosts."""

from collections.abc import Sequence
from typing import Any

import click

from corepair.cli.adoption import adopt_hosts
from corepair.cli.client import OperatorClient, quote_path_segment
from corepair.cli.options import drop_unset_options
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS, print_json
from corepair.cli.records import Record
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.placement.errors import InputError

_MAINTENANCE_COLUMNS = "name state usage.vms"

command = ServiceGroup("hosts", default_action="list")

_hosts_argument = click.argument("hosts", nargs=-1, required=True, metavar="HOST...")


@command.command("list")
@click.option("--state")
@click.option("--boundary")
@click.option("--zone")
@click.option("--rack")
@click.option("--trait")
@click.option("--agent")
@click.option("--adopted/--no-adopted", default=None)
@click.pass_obj
def list_hosts(service: ServiceContext, /, **filters: Any) -> None:
    """list hosts and their usage"""
    hosts = service.client.iter_items("/v1/hosts", **drop_unset_options(**filters))
    usage = "usage.vms usage.cores usage.cores_offered usage.stranded_threads usage.overfull"
    service.print_list(hosts, f"name state boundary adopted agent zone rack {usage}")


@command.command("show")
@click.argument("host")
@click.pass_obj
def show_host(service: ServiceContext, host: str) -> None:
    """show one host"""
    service.print_record(service.client.get(_build_host_path(host)))


@command.command("vms")
@click.argument("host")
@click.pass_obj
def list_host_vms(service: ServiceContext, host: str) -> None:
    """list the VMs on a host"""
    service.client.get(_build_host_path(host))
    vms = service.client.iter_items("/v1/vms", host=host)
    service.print_list(vms, "name tenant state vcpus memory_mb boundary isolation")


@command.command("adopt")
@_hosts_argument
@click.option("--dry-run", is_flag=True, help="only show the preview")
@click.option("--override", is_flag=True, help="adopt despite the preview's refusals")
@click.pass_obj
def adopt_named_hosts(
    service: ServiceContext, hosts: tuple[str, ...], dry_run: bool, override: bool
) -> int:
    """have agents enforce isolation on these hosts, after a preview of its cost"""
    return adopt_hosts(service, hosts, dry_run, override)


@command.command("disown")
@click.argument("host")
@click.pass_obj
def disown_host(service: ServiceContext, host: str) -> None:
    """only observe a host again: its VMs lose their isolation, and plans exclude it"""
    service.client.delete(_build_host_path(host) + "/adoption")
    service.print_result({"name": host, "adopted": False}, f"{host} is only observed now.")


@command.command("maintain")
@_hosts_argument
@click.pass_obj
def start_maintenance(service: ServiceContext, hosts: tuple[str, ...]) -> None:
    """put hosts in maintenance: they accept no new VMs, and keep their current ones"""
    service.print_list(_set_maintenance(service.client, hosts, "PUT"), _MAINTENANCE_COLUMNS)


@command.command("drain")
@_hosts_argument
@click.pass_obj
def drain_hosts(service: ServiceContext, hosts: tuple[str, ...]) -> int:
    """put hosts in maintenance, and propose a plan that empties them"""
    from corepair.cli.stored_plans import print_stored_plan, propose_plan
    from corepair.solver.planners.request import RebalanceRequest

    for host in hosts:
        if not service.client.get(_build_host_path(host))["adopted"]:
            raise InputError(f'host "{host}" is not adopted, so no plan may touch it')
    _set_maintenance(service.client, hosts, "PUT")
    plan = propose_plan(service.client, RebalanceRequest("drain", hosts=hosts, n_plus_one=True))
    (print_json if service.json_output else print_stored_plan)(plan)
    return EXIT_INCOMPLETE if plan["blocked"] else EXIT_SUCCESS


@command.command("activate")
@_hosts_argument
@click.pass_obj
def end_maintenance(service: ServiceContext, hosts: tuple[str, ...]) -> None:
    """end the maintenance of hosts, and remove the cordons of drains"""
    service.print_list(_set_maintenance(service.client, hosts, "DELETE"), _MAINTENANCE_COLUMNS)


@command.command("delete")
@click.argument("host")
@click.option("--with-vms", is_flag=True, help="also delete the records of its VMs")
@click.pass_obj
def delete_host(service: ServiceContext, host: str, with_vms: bool) -> None:
    """delete a host's record; refused while it has VMs"""
    service.client.delete(_build_host_path(host), with_vms=with_vms)
    service.print_result({"name": host, "deleted": True}, f"Deleted {host}.")


def _build_host_path(host: str) -> str:
    return f"/v1/hosts/{quote_path_segment(host)}"


def _set_maintenance(client: OperatorClient, hosts: Sequence[str], method: str) -> list[Record]:
    """Look up every host first, so that an unknown name changes none."""
    for host in hosts:
        client.get(_build_host_path(host))
    return [client.request_json(method, _build_host_path(host) + "/maintenance") for host in hosts]
