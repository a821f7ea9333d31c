"""`corepair tiers`: the security tiers that tenants are assigned to."""

from collections.abc import Callable
from typing import Any

import click

from corepair.cli.client import RequestError, quote_path_segment
from corepair.cli.options import drop_unset_options, parse_comma_list
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.cli.tier_impact import (
    lower_vms_option,
    preview_option,
    print_impact_preview,
    print_saved_change,
)
from corepair.placement.errors import InputError
from corepair.placement.model import BOUNDARIES

_FIELDS = ("boundary", "traits", "paired", "price", "upgrades", "public", "retired", "description")

command = ServiceGroup("tiers", default_action="list")


def _add_tier_options(callback: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `create` and `change` share."""
    options: list[Callable[[Callable[..., None]], Callable[..., None]]] = [
        click.option(
            "--traits", type=parse_comma_list, metavar="A,B", help="that its VMs' hosts must have"
        ),
        click.option(
            "--paired/--no-paired", default=None, help="guests see their vCPUs as siblings"
        ),
        click.option("--price", help='per vCPU-hour; "" for none'),
        click.option(
            "--upgrades",
            type=parse_comma_list,
            metavar="A,B",
            help='the stronger boundaries that its tenants may request; "" for none; default: all',
        ),
        click.option("--public/--no-public", default=None, help="every tenant may choose it"),
        click.option("--description"),
        preview_option,
        lower_vms_option,
    ]
    for add_option in reversed(options):
        callback = add_option(callback)
    return callback


@command.command("list")
@click.pass_obj
def list_tiers(service: ServiceContext) -> None:
    """list every tier"""
    keys = "name boundary paired traits price upgrades public default retired description"
    service.print_list(service.client.iter_items("/v1/tiers"), keys)


@command.command("show")
@click.argument("tier")
@click.pass_obj
def show_tier(service: ServiceContext, tier: str) -> None:
    """show one tier"""
    service.print_record(service.client.get(_build_tier_path(tier)))


@command.command("create")
@click.argument("tier")
@click.option("--boundary", type=click.Choice(BOUNDARIES), required=True)
@_add_tier_options
@click.pass_obj
def create_tier(service: ServiceContext, /, tier: str, preview: bool, **fields: Any) -> None:
    """add a tier"""
    try:
        service.client.get(_build_tier_path(tier))
    except RequestError as error:
        if error.status != 404:
            raise
    else:
        raise InputError(f'there is already a tier "{tier}"; use `corepair tiers change`')
    _save_tier(service, tier, drop_unset_options(**fields), {}, preview)


@command.command("change")
@click.argument("tier")
@click.option("--boundary", type=click.Choice(BOUNDARIES))
@click.option("--retired/--no-retired", default=None, help="it accepts no new tenants")
@_add_tier_options
@click.pass_obj
def change_tier(service: ServiceContext, /, tier: str, preview: bool, **fields: Any) -> None:
    """change the given fields, and raise its tenants' VMs immediately"""
    current, headers = service.client.get_for_update(_build_tier_path(tier))
    body = {key: current[key] for key in _FIELDS}
    stronger = BOUNDARIES[BOUNDARIES.index(current["boundary"]) + 1 :]
    if tuple(current["upgrades"]) == stronger:
        body["upgrades"] = None
    elif fields["boundary"]:
        stronger = BOUNDARIES[BOUNDARIES.index(fields["boundary"]) + 1 :]
        body["upgrades"] = [boundary for boundary in current["upgrades"] if boundary in stronger]
    _save_tier(service, tier, body | drop_unset_options(**fields), headers, preview)


@command.command("retire")
@click.argument("tier")
@click.pass_obj
def retire_tier(service: ServiceContext, tier: str) -> None:
    """accept no new tenants on a tier; its current tenants remain"""
    service.print_result(service.client.delete(_build_tier_path(tier)), f"Tier {tier} is retired.")


def _build_tier_path(tier: str) -> str:
    return f"/v1/tiers/{quote_path_segment(tier)}"


def _save_tier(
    service: ServiceContext, tier: str, body: dict[str, Any], headers: dict[str, str], preview: bool
) -> None:
    path, body["price"] = _build_tier_path(tier), body.get("price") or None
    if preview:
        print_impact_preview(service, service.client.post(path + "/preview", body))
    else:
        result = service.client.request_json("PUT", path, body, headers=headers)
        headline = f"Tier {result['name']} has boundary {result['boundary']}."
        print_saved_change(service, result, headline)
