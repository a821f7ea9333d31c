"""Reads sysfs and procfs files, and writes the agent's files atomically."""

import os
from pathlib import Path


def read_kernel_file(path: Path | str, dir_fd: int | None = None) -> str:
    """Empty if `path` is unreadable: tasks exit and CPUs go offline at any time."""
    try:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
        try:
            return os.read(descriptor, 16384).decode(errors="replace").strip(" \r\n\0")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def write_atomically(path: Path, text: str, mode: int = 0o600) -> None:
    # libvirt runs every executable in a hook directory, so the mode is set last.
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with open(temporary_path, "w", encoding="utf-8", opener=_open_owner_only) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
            os.fchmod(file.fileno(), mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    finally:
        os.close(directory_fd)


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
