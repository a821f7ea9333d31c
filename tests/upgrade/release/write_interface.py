"""Prints the release's commands, options, settings and error codes as JSON."""

import argparse
import json
import pkgutil
from dataclasses import fields
from importlib import import_module

import corepair.control
from corepair.agents.node.main import _parser as build_agent_parser
from corepair.agents.nova.adviser import Options
from corepair.cli.main import COMMANDS, build_parser
from corepair.control.problems import CODES
from corepair.control.settings import AreaSettings


def list_commands(parser, words):
    """Yields the words of `parser` and of each subcommand, with their options."""
    yield words, [option for action in parser._actions for option in action.option_strings]
    for name, subparser in get_subparsers(parser).items():
        yield from list_commands(subparser, [*words, name])


def get_subparsers(parser):
    actions = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return actions[0].choices if actions else {}


commands = list(list_commands(build_agent_parser(), ["agent"]))
for name in COMMANDS.keys() - {"agent"}:
    commands += list_commands(get_subparsers(build_parser(name))[name], [name])
for module in pkgutil.walk_packages(corepair.control.__path__, "corepair.control."):
    if module.name.endswith(".settings"):
        import_module(module.name)
interface = {
    "commands": commands,
    "settings": [name for each in AreaSettings.__subclasses__() for name in each.model_fields],
    "filter_options": [field.name for field in fields(Options)],
    "error_statuses": {code: status for code, (status, _) in CODES.items()},
}
print(json.dumps(interface))
