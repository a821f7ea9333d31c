"""The source of a command's fleet: a file, or a running service."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from corepair.cli.client import connect_to_service
from corepair.cli.garbage_collection import suspend_gc
from corepair.formats.fleet_file import parse_fleet, read_fleet
from corepair.placement.errors import InputError
from corepair.placement.model import Fleet


@dataclass(frozen=True, slots=True)
class FleetSource:
    """Exactly one of the two fields is set."""

    path: str | None
    server_url: str | None

    @property
    def is_live(self) -> bool:
        return self.path is None

    def load_fleet(self) -> Fleet:
        # At the default threshold, scanning a large fleet's copies takes much of the run time.
        gc.set_threshold(200_000)
        with suspend_gc():
            if self.path is not None:
                return read_fleet(self.path)
            data = connect_to_service(self.server_url).download("/v1/fleet")
            return parse_fleet(data, str(self.server_url))


def add_fleet_source_options(callback: Callable[..., int]) -> Callable[..., int]:
    """Add FLEET and `--server`, and pass them to `callback` as `source`.

    COREPAIR_SERVER alone never selects the live fleet.
    """

    # Only a variadic argument can be omitted before a required one, as in `whatif scenarios`.
    @click.argument("fleet_paths", nargs=-1, metavar="[FLEET]", help="a fleet file, JSON or YAML")
    @click.option(
        "--server", metavar="URL", help="use its live fleet, with a token in $COREPAIR_TOKEN"
    )
    @wraps(callback)
    def invoke_callback(fleet_paths: tuple[str, ...], server: str | None, **options: Any) -> int:
        if len(fleet_paths) > 1:
            raise InputError(
                f"name one fleet file, not {len(fleet_paths)}: {' '.join(fleet_paths)}"
            )
        if not fleet_paths and not server:
            raise InputError("name a fleet file, or a service with --server URL")
        if fleet_paths and server:
            raise InputError("name a fleet file or --server, not both")
        source = FleetSource(fleet_paths[0], None) if fleet_paths else FleetSource(None, server)
        return callback(source=source, **options)

    return invoke_callback
