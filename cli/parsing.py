"""Base classes of all Click commands and groups, with the checks that Click lacks."""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any

import click
from click.core import ParameterSource

_OPTION_NAME = re.compile(r"--?[a-zA-Z][^ ]*")


class Command(click.Command):
    """`exclusive` names parameters of which at most one may be given."""

    def __init__(self, *args: Any, exclusive: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._exclusive = exclusive

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the whole summary, which the command list wraps. Click would truncate it."""
        return self.help or ""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        self._reject_missing_values(ctx, args)
        remaining_args = super().parse_args(ctx, args)
        given_parameters = [
            parameter.get_error_hint(ctx)
            for parameter in self.params
            if parameter.name in self._exclusive
            and ctx.get_parameter_source(parameter.name) is ParameterSource.COMMANDLINE
        ]
        if len(given_parameters) > 1:
            ctx.fail(f"{' and '.join(given_parameters)} are mutually exclusive.")
        return remaining_args

    def _reject_missing_values(self, ctx: click.Context, args: list[str]) -> None:
        """Click takes any next argument as an option's value.

        With an empty variable, `--description $TEXT --preview` would then apply the change.
        """
        value_options = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            if option.to_info_dict()["flag_value"] is None
            for name in option.opts
        }
        for name, value in pairwise(takewhile(lambda arg: arg != "--", args)):
            if name in value_options and _OPTION_NAME.fullmatch(value):
                ctx.fail(f"Option '{name}' requires an argument, but is followed by '{value}'.")


class Group(click.Group, Command):
    """Lists its subcommands in definition order."""

    command_class = Command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("subcommand_metavar", "ACTION [ARGS]...")
        super().__init__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)
