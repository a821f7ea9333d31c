"""Command groups whose actions call the service, such as `corepair tiers list`."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import click

from corepair.cli.client import OperatorClient, connect_to_service
from corepair.cli.options import JSON_HELP, SERVER_HELP
from corepair.cli.output import print_json, print_result
from corepair.cli.parsing import Group
from corepair.cli.records import Record, format_record, print_records


class ServiceContext:
    """The `--server` and `--json` options of one invocation. Actions receive it by `pass_obj`."""

    server_url: str | None = None
    json_output = False

    @cached_property
    def client(self) -> OperatorClient:
        return connect_to_service(self.server_url)

    def print_result(self, result: object, *lines: str) -> None:
        print_result(self.json_output, result, *lines)

    def print_list(self, records: Iterable[Record], keys: str) -> None:
        if self.json_output:
            print_json({"items": list(records)})
        else:
            print_records(records, keys)

    def print_record(self, record: Record, keys: str | None = None) -> None:
        self.print_result(record, *format_record(record, keys))


class ServiceGroup(Group):
    """Accepts `--server` and `--json` before or after the action, which is optional."""

    def __init__(self, name: str, default_action: str) -> None:
        super().__init__(
            name,
            params=_build_service_options(),
            callback=self._invoke_default_action,
            invoke_without_command=True,
            subcommand_metavar="[ACTION] [ARGS]...",
            epilog=f"The default action is {default_action}.",
        )
        self._default_action = default_action

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        cmd.params += _build_service_options()
        super().add_command(cmd, name)

    def _invoke_default_action(self) -> Any:
        context = click.get_current_context()
        if context.invoked_subcommand is None:
            return context.invoke(self.commands[self._default_action])
        return None


def _build_service_options() -> list[click.Parameter]:
    common: dict[str, Any] = {"expose_value": False, "callback": _store_service_option}
    return [
        click.Option(["--server", "server_url"], metavar="URL", help=SERVER_HELP, **common),
        click.Option(["--json", "json_output"], is_flag=True, help=JSON_HELP, **common),
    ]


def _store_service_option(context: click.Context, option: click.Parameter, value: object) -> None:
    """An action's unset option must not overwrite the value given before the action."""
    service = context.ensure_object(ServiceContext)
    if value not in (None, False):
        setattr(service, option.name, value)
