"""The table of top-level commands. Only the module of the invoked command is imported."""

from importlib import import_module

import click

from corepair import __version__
from corepair.cli.garbage_collection import suspend_gc
from corepair.cli.parsing import Command, Group

# Command name: its module in `corepair.cli.commands`, and its summary.
COMMANDS: dict[str, tuple[str | None, str]] = {
    "place": ("place", "choose hosts for unplaced VMs"),
    "check": ("check", "find rule violations and stranded threads, and draw the cores"),
    "replay": ("replay", "replay a trace of VM requests on a fleet"),
    "rebalance": ("rebalance", "plan migrations that repair, pair, consolidate, balance or drain"),
    "whatif": ("whatif", "answer capacity questions without changing anything"),
    "import": ("import_inventory", "convert RVTools, OpenStack or generic exports to a fleet file"),
    "demo": ("demo", "try corepair on a generated fleet"),
    "serve": ("serve", "run the API and the dashboard"),
    "worker": ("worker", "run the service's jobs from Redis"),
    "database": ("database", "migrate, back up and restore the service's database"),
    "fleet": ("fleet", "load a fleet file into the service, or export the live fleet"),
    "hosts": ("hosts", "list, adopt and maintain the service's hosts"),
    "tiers": ("tiers", "create, change and retire security tiers"),
    "tenants": ("tenants", "assign tenants to tiers"),
    "tokens": ("tokens", "issue and revoke API tokens"),
    "plans": ("plans", "review, approve and follow migration plans"),
    "jobs": ("jobs", "list and cancel the service's jobs"),
    "agents": ("agents", "enrol and list node agents, and show the security posture"),
    "billing": ("billing", "report charges, costs and delivery"),
    "openstack": ("openstack", "check, export and sync an OpenStack cloud"),
    # `main` delegates this one to `corepair-agent` without importing Click.
    "agent": (None, "inspect this hypervisor and enforce its core-scheduling cookies"),
}


def load_command(name: str) -> click.Command:
    module_name, summary = COMMANDS[name]
    if module_name is None:
        raise click.UsageError(f"{name} must be the first argument")
    with suspend_gc():
        command: click.Command = import_module(f"corepair.cli.commands.{module_name}").command
    command.help = f"{summary[0].upper()}{summary[1:]}."
    return command


class _LazyGroup(Group):
    """`commands` holds placeholders, which suffice for `--help` and for spelling suggestions."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str, click.Command, list[str]]:
        _, _, command_args = super().resolve_command(ctx, args)
        return args[0], load_command(args[0]), command_args


root_command = _LazyGroup(
    "corepair",
    commands=[Command(name, help=summary) for name, (_, summary) in COMMANDS.items()],
    help="Place VMs so that strangers never share a CPU core.",
    epilog="Exit status: 0 done, 1 not all of it could be done, 2 bad input.",
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
click.version_option(__version__, message="corepair %(version)s")(root_command)
