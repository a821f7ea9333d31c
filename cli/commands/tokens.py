"""`corepair tokens`: the API's access tokens."""

import sys
from typing import Any

import click

from corepair.cli.client import quote_path_segment
from corepair.cli.options import drop_unset_options, parse_duration_seconds
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.placement.errors import InputError

_ROLE_HELP = "admin, reader, scheduler, agent or tenant"

command = ServiceGroup("tokens", default_action="list")

_tenant_option = click.option("--tenant", help="with the role tenant")
_host_option = click.option("--host", help="with the role agent")


@command.command("list")
@click.option("--role", help=_ROLE_HELP)
@_tenant_option
@_host_option
@click.pass_obj
def list_tokens(service: ServiceContext, /, **filters: str | None) -> None:
    """list every token, without its secret"""
    tokens = service.client.iter_items("/v1/tokens", **filters)
    keys = "id name role tenant host created_at expires_at revoked_at suspended_at"
    service.print_list(tokens, keys)


@command.command("issue")
@click.option("--role", required=True, help=_ROLE_HELP)
@_tenant_option
@_host_option
@click.option("--name", help="its purpose")
@click.option(
    "--expires-in",
    "expires_in_seconds",
    type=parse_duration_seconds,
    metavar="TIME",
    help="such as 90d; default: never",
)
@click.pass_obj
def issue_token(service: ServiceContext, /, **fields: Any) -> None:
    """create a token, and print it alone on standard output"""
    result = service.client.post("/v1/tokens", drop_unset_options(**fields))
    print(f"Token {result['id']}, shown only this once:", file=sys.stderr)
    service.print_result(result, result["token"])


@command.command("revoke")
@click.argument("token_id", metavar="ID")
@click.pass_obj
def revoke_token(service: ServiceContext, token_id: str) -> None:
    """revoke a token, by its id"""
    service.client.delete(f"/v1/tokens/{quote_path_segment(token_id)}")
    service.print_result({"id": token_id, "revoked": True}, f"Revoked {token_id}.")


@command.command("confirm")
@click.argument("token_ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "all_tokens", is_flag=True, help="every suspended token")
@click.option("--role", help="only tokens with this role")
@click.pass_obj
def confirm_tokens(
    service: ServiceContext, token_ids: tuple[str, ...], all_tokens: bool, role: str | None
) -> None:
    """reactivate tokens that a restore suspended"""
    if bool(token_ids) == all_tokens:
        raise InputError("give either token ids or --all")
    body = {"ids": list(token_ids) or None, **drop_unset_options(role=role)}
    result = service.client.post("/v1/token-confirmations", body)
    service.print_result(result, f"Tokens confirmed: {len(result['confirmed'])}.")


@command.command("whoami")
@click.pass_obj
def show_identity(service: ServiceContext) -> None:
    """show the role of $COREPAIR_TOKEN"""
    service.print_record(service.client.get("/v1/whoami"))
