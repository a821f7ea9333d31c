"""Checks that deployment files use only existing commands and settings."""

import click

from corepair.agents.node import main as agent
from corepair.cli.command_table import load_command


def assert_command_parses(command):
    name, *words = command
    if name == "corepair-agent":
        agent._build_parser().parse_args(words)
        return
    assert name == "corepair"
    subcommand = load_command(words.pop(0))
    if isinstance(subcommand, click.Group):
        subcommand = subcommand.commands[words.pop(0)]
    # Click caches a command's help option from its first context, so pass the real names.
    subcommand.make_context(name, words, help_option_names=["-h", "--help"])


def list_setting_names():
    from corepair.api.app import get_api_routes
    from corepair.control.settings import ENV_PREFIX, SettingsSection

    get_api_routes()  # It imports every area.
    kinds = SettingsSection.__subclasses__()
    return {ENV_PREFIX + name.upper() for kind in kinds for name in kind.model_fields}
