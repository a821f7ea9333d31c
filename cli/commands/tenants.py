"""`corepair tenants`: tenants' tiers, and the isolation status of their VMs."""

import click

from corepair.cli.client import quote_path_segment
from corepair.cli.options import drop_unset_options, parse_comma_list
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.cli.tier_impact import (
    lower_vms_option,
    preview_option,
    print_impact_preview,
    print_saved_change,
)
from corepair.placement.errors import InputError

command = ServiceGroup("tenants", default_action="list")


@command.command("list")
@click.option("--tier")
@click.pass_obj
def list_tenants(service: ServiceContext, tier: str | None) -> None:
    """list the tenants that have a VM or an assigned tier"""
    tenants = service.client.iter_items("/v1/tenants", tier=tier)
    service.print_list(tenants, "name tier on_default_tier boundary vms vcpus")


@command.command("show")
@click.argument("tenant")
@click.pass_obj
def show_tenant(service: ServiceContext, tenant: str) -> None:
    """show a tenant's tier, and the tiers that it may choose"""
    service.print_record(service.client.get(f"/v1/tenants/{quote_path_segment(tenant)}"))


@command.command("vms")
@click.argument("tenant")
@click.pass_obj
def list_tenant_vms(service: ServiceContext, tenant: str) -> None:
    """list a tenant's VMs, and whether the boundary of each is enforced"""
    vms = service.client.iter_items("/v1/vms", tenant=tenant)
    service.print_list(vms, "name state host vcpus memory_mb boundary isolation isolation_since")


@command.command("set", exclusive=("tier", "default_tier"))
@click.argument("tenant")
@click.option("--tier")
@click.option("--default-tier", is_flag=True, help="remove its tier assignment")
@click.option(
    "--offered", type=parse_comma_list, metavar="A,B", help="tiers that it may choose for itself"
)
@preview_option
@lower_vms_option
@click.pass_obj
def set_tenant_tier(
    service: ServiceContext,
    tenant: str,
    tier: str | None,
    default_tier: bool,
    offered: list[str] | None,
    preview: bool,
    lower_vms: bool,
) -> None:
    """assign a tier to a tenant, and raise its VMs to it immediately"""
    client, path = service.client, f"/v1/tenants/{quote_path_segment(tenant)}"
    body = drop_unset_options(offered=offered, lower_vms=lower_vms)
    headers: dict[str, str] = {}
    if tier is not None or default_tier:
        body["tier"] = tier
    elif offered is not None:
        current, headers = client.get_for_update(path)
        body["tier"] = None if current["on_default_tier"] else current["tier"]
    else:
        raise InputError("give --tier, --default-tier or --offered")
    if preview:
        print_impact_preview(service, client.post(path + "/preview", body))
    else:
        result = client.request_json("PUT", path, body, headers=headers)
        print_saved_change(service, result, f"{result['name']} is on tier {result['tier']}.")
