"""Checks the version of the hook's interpreter, in the file system that libvirt sees.

That may be another container's or the host's, whose programs cannot be executed from here. The
version is then read from the interpreter's file name, after following its symlinks.
"""

import os
import re
import subprocess
from pathlib import Path

from corepair.agents.node.files import read_kernel_file
from corepair.placement.errors import InputError

MINIMUM_VERSION = (3, 11)
_DAEMON_NAMES = ("libvirtd", "virtqemud")
_MAX_SYMLINKS = 40
_TIMEOUT_SECONDS = 30


def check_hook_python(sysroot: Path, python: Path) -> None:
    """Raise InputError unless libvirt finds Python `MINIMUM_VERSION` or later at `python`."""
    libvirt_root = _find_libvirt_root(sysroot)
    subject = f"--hook-python {python}, in {libvirt_root},"
    try:
        if libvirt_root.samefile("/"):
            command = [str(python), "--version"]
            result = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS)
            description = result.stdout.decode(errors="replace")
        else:
            description = _resolve_executable(libvirt_root, python).name
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(
            f"{subject} cannot be checked: {error}. The file must exist where libvirt runs, and "
            "this command needs root, the host's PID namespace and CAP_SYS_PTRACE"
        ) from None
    match = re.search(r"python ?(\d+)\.(\d+)", description, re.IGNORECASE)
    if match is None:
        raise InputError(f"{subject} has no known version; pass a path such as /usr/bin/python3.11")
    if (int(match[1]), int(match[2])) < MINIMUM_VERSION:
        raise InputError(
            f"{subject} is Python {match[1]}.{match[2]}, and the hook needs "
            f"{'.'.join(map(str, MINIMUM_VERSION))} or later. Install a newer one where libvirt "
            "runs, and pass its path"
        )


def _find_libvirt_root(sysroot: Path) -> Path:
    """The daemon's root directory, or the host's while a socket-activated daemon is stopped."""
    for process in sorted((sysroot / "proc").glob("[0-9]*")):
        try:
            # Any user can start a session daemon of the same name.
            is_trusted = process.stat().st_uid == os.geteuid()
        except OSError:
            continue  # The process has exited.
        if is_trusted and read_kernel_file(process / "comm") in _DAEMON_NAMES:
            return process / "root"
    return sysroot / "proc/1/root"


def _resolve_executable(root: Path, path: Path) -> Path:
    """Follow symlinks as if chrooted to `root`. Raises OSError unless the result is executable."""
    resolved, pending, symlink_count = Path("/"), list(path.parts), 0
    while pending:
        resolved = Path(os.path.normpath(resolved / pending.pop(0)))
        file = root / resolved.relative_to(resolved.anchor)
        if file.is_symlink():
            symlink_count += 1
            if symlink_count > _MAX_SYMLINKS:
                raise OSError(f"{path} is a symlink loop")
            resolved, pending = resolved.parent, [*file.readlink().parts, *pending]
    if not (file.is_file() and file.stat().st_mode & 0o111):
        raise OSError(f"{resolved} is not an executable file")
    return resolved
