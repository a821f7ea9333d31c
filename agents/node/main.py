"""`corepair-agent`, also available as `corepair agent`."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from corepair import __version__
from corepair.agents.node import commands
from corepair.agents.node.state import DEFAULT_STATE_DIRECTORY
from corepair.placement.errors import InputError

BAD_INPUT = 2


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="corepair-agent",
        description="Inspect this hypervisor and enforce its core-scheduling cookies.",
        epilog="Exit status: 0 done, 1 not all of it could be done, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"corepair {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(
        name: str, handler: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        summary = handler.__doc__ or ""
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=handler)
        subparser.add_argument(
            "--sysroot",
            type=Path,
            default=Path("/"),
            metavar="DIR",
            help="the directory with the host's sys, proc, run and etc (default: /)",
        )
        subparser.add_argument(
            "--state-dir",
            type=Path,
            default=os.environ.get("COREPAIR_AGENT_STATE_DIR") or DEFAULT_STATE_DIRECTORY,
            metavar="DIR",
            help="where the token, policy and samples are kept (default: %(default)s)",
        )
        if name != "run":
            subparser.add_argument("--json", action="store_true", help="print one JSON object")
        return subparser

    add_command("inspect", commands.inspect_host)
    add_command("doctor", commands.diagnose_host)
    add_command("status", commands.show_status)
    add_command("run", commands.run_daemon)
    install = add_command("install", commands.install_agent)
    install.add_argument(
        "--destination",
        type=Path,
        metavar="DIR",
        help="write under this directory, not the sysroot",
    )
    install.add_argument(
        "--hook-python",
        type=Path,
        metavar="FILE",
        help="from a container: write no unit, copy the hook's code into the state directory, and "
        "have libvirt run it with this Python (3.11 or later)",
    )
    enrol = add_command("enrol", commands.enrol_host)
    enrol.add_argument("--server", metavar="URL", default=os.environ.get("COREPAIR_SERVER"))
    enrol.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help="holds the enrolment token (default: $COREPAIR_ENROLMENT_TOKEN)",
    )
    enrol.add_argument("--host", help="this host's name in corepair (default: its hostname)")
    enrol.add_argument("--ca-file", type=Path, metavar="FILE", help="the CA bundle for TLS")
    enrol.add_argument("--allow-http", action="store_true", help="accept a server without TLS")
    enrol.add_argument("--force", action="store_true", help="replace the current credentials")
    add_command("rotate", commands.rotate_token)
    add_command("release", commands.release_host).add_argument(
        "--all", action="store_true", help="also remove the cookies that libvirt's sched_core gives"
    )
    add_command("resume", commands.resume_enforcement)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except InputError as error:
        print(f"corepair-agent: {error}", file=sys.stderr)
    except OSError as error:
        if error.filename is None:
            raise
        hint = "; run as root" if isinstance(error, PermissionError) else ""
        print(f"corepair-agent: {error.filename}: {error.strerror}{hint}", file=sys.stderr)
    return BAD_INPUT
