"""Writes libvirt's hook and the systemd unit, and validates the installed hook."""

import os
import re
import shlex
import sys
from pathlib import Path

import corepair
from corepair.agents.node.files import read_kernel_file, write_atomically

HOOK_PATH = "etc/libvirt/hooks/qemu.d/corepair"
UNIT_PATH = "etc/systemd/system/corepair-agent.service"

_LIBRARY = Path(corepair.__file__).absolute().parents[1]


def _render_template(template: str, values: dict[str, str]) -> str:
    text = Path(__file__).with_name(template).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], text)


def _quote_unit_argument(argument: object) -> str:
    return '"' + str(argument).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _write_file(path: Path, text: str, mode: int) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text, mode)
    return path


def _write_hook(destination: Path, **paths: object) -> Path:
    values = {key.upper(): shlex.quote(str(path)) for key, path in paths.items()}
    return _write_file(destination / HOOK_PATH, _render_template("hook.sh", values), 0o755)


def install_hook_and_unit(destination: Path, root: Path, state: Path) -> list[Path]:
    """Write the hook and the unit under `destination`, for an agent that runs with this `root` and
    `state`.
    """
    root, state = root.absolute(), state.absolute()
    command = [sys.executable, "-P", "-m", "corepair.agents.node", "run"]
    command += ["--sysroot", str(root), "--state-dir", str(state)]
    unit = _render_template(
        "corepair-agent.service",
        {
            "COMMAND": " ".join(map(_quote_unit_argument, command)),
            "STATE": _quote_unit_argument(state),
        },
    )
    return [
        _write_hook(destination, python=sys.executable, library=_LIBRARY, root=root, state=state),
        _write_file(destination / UNIT_PATH, unit, 0o644),
    ]


def install_from_container(destination: Path, state: Path, python: Path) -> list[Path]:
    """Write the hook and a copy of its code, for a libvirt that sees only `state` and `python`."""
    state = state.absolute()
    for pattern in ("__init__.py", "placement/*.py", "agents/*.py", "agents/node/*.py"):
        for source in (_LIBRARY / "corepair").glob(pattern):
            copy = state / "lib" / source.relative_to(_LIBRARY)
            _write_file(copy, source.read_text(encoding="utf-8"), 0o600)
    hook = _write_hook(destination, python=python, library=state / "lib", root="/", state=state)
    return [hook, state / "lib"]


def get_hook_error(root: Path) -> str | None:
    """Why the installed hook cannot work, or None. It fails open, so nothing else shows this."""
    path = root / HOOK_PATH
    try:
        text = path.read_text(errors="replace")
        settings = {
            key: shlex.split(value)[0]
            for key, value in re.findall(r"^(python|library|root|state)=(.+)$", text, re.MULTILINE)
        }
        python, library, state = (Path(settings[key]) for key in ("python", "library", "state"))
    except OSError as error:
        return f"{path}: {error.strerror}"
    except (KeyError, IndexError, ValueError):
        return f"{path} is not corepair's hook"
    if not os.access(path, os.X_OK):
        return f"{path} is not executable"
    # An agent in a container does not see the files that the hook sees.
    if settings.get("root") == str(root.absolute()):
        for required_path in (python, library / "corepair/agents/node/hook.py"):
            if not required_path.exists():
                return f"{path} needs {required_path}, which is missing"
    for operation in ("prepare", "started"):
        if status := read_kernel_file(state / f"hook-{operation}.failed"):
            return f"{path} ended with status {status} at the last start, and let the VM through"
    return None
