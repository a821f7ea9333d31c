"""Validates a command's output path before the command does slow work."""

from collections.abc import Iterable
from pathlib import Path

from corepair.placement.errors import InputError


def validate_output_path(
    option: str, target: str | Path | None, input_paths: Iterable[str] = ()
) -> None:
    """`input_paths` are files that the command reads and that `target` must not overwrite."""
    if target is None:
        return
    path = Path(target)
    if str(target) == "-":
        raise InputError(f"{option} takes a file; for standard output, name /dev/stdout")
    if path.is_dir():
        raise InputError(f"{option}: {path} is a directory; name a file")
    if not path.parent.is_dir():
        raise InputError(f"{option}: there is no directory {path.parent}")
    if path.is_file() and path.resolve() in (Path(name).resolve() for name in input_paths):
        raise InputError(f"{option} {path} would overwrite an input file; name another")
