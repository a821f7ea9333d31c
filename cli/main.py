"""The entry point: runs one command and converts its exceptions to exit statuses."""

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence

from corepair.cli.garbage_collection import suspend_gc
from corepair.placement.errors import InputError

EXIT_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack characters of host and VM names.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = list(sys.argv[1:] if argv is None else argv)
    if args[:1] == ["agent"]:
        from corepair.agents.node.main import main as run_agent

        return run_agent(args[1:])
    # OpenBLAS starts one busy-waiting thread per CPU when numpy is imported. The solver's matrix
    # products are too small to use them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        exit_status = _run_command(args)
        sys.stdout.flush()
    except InputError as error:
        print(f"corepair: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except BrokenPipeError:
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            if error.errno != errno.ENOSPC:
                raise
            _discard_stdout()
        print(f"corepair: {error.filename or 'cannot write'}: {error.strerror}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return exit_status


def _run_command(args: list[str]) -> int:
    """Bypasses `click.Command.main`, which exits with 1 on a closed pipe and on Ctrl-C."""
    with suspend_gc():
        import click

        from corepair.cli.command_table import root_command

    try:
        with root_command.make_context("corepair", args) as context:
            return int(root_command.invoke(context) or 0)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.UsageError as error:
        error.show()
        return EXIT_BAD_INPUT


def _discard_stdout() -> None:
    """Python flushes standard output again at exit, which would fail a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
