"""`install --hook-python` checks the interpreter that libvirt sees, not the installer's own."""

import pytest

from corepair.agents.node.install import HOOK_PATH


@pytest.fixture
def install_hook(tmp_path, command):
    paths = ("--sysroot", tmp_path, "--state-dir", tmp_path / "state")
    return lambda python="/usr/bin/python3": command(
        "agent", "install", *paths, "--hook-python", python
    )


def add_process(sysroot, pid, name, interpreter):
    """A process whose /usr/bin/python3 leads to `interpreter` through absolute symlinks."""
    root = sysroot / f"proc/{pid}/root"
    for directory in ("usr/bin", "etc/alternatives"):
        (root / directory).mkdir(parents=True)
    (root.parent / "comm").write_text(f"{name}\n")
    (root / "bin").symlink_to("/usr/bin")
    (root / "usr/bin/python3").symlink_to("/etc/alternatives/python3")
    (root / "etc/alternatives/python3").symlink_to(f"../../bin/{interpreter}")
    (root / "usr/bin" / interpreter).touch(0o755)


@pytest.mark.parametrize("daemon", ["libvirtd", "virtqemud"])
def test_install_rejects_old_python_in_the_libvirt_container(tmp_path, install_hook, daemon):
    add_process(tmp_path, 1, "systemd", "python3.12")
    add_process(tmp_path, 700, daemon, "python3.9")
    result = install_hook()
    assert result.status == 2
    assert "is Python 3.9, and the hook needs 3.11" in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["proc"]


def test_install_accepts_new_python_in_the_libvirt_container(tmp_path, install_hook):
    add_process(tmp_path, 1, "systemd", "python3.9")
    add_process(tmp_path, 700, "libvirtd", "python3.12")
    assert install_hook().status == 0
    installed = (tmp_path / HOOK_PATH).read_text()
    assert "is not an executable file" in install_hook("/usr/bin/python3.13").err
    assert (tmp_path / HOOK_PATH).read_text() == installed


@pytest.mark.parametrize(
    ("interpreter", "message"), [("python3.10", "is Python 3.10"), ("wrapper", "no known version")]
)
def test_install_checks_the_host_while_libvirt_is_stopped(
    tmp_path, install_hook, interpreter, message
):
    add_process(tmp_path, 1, "systemd", interpreter)
    assert message in install_hook().err


def test_install_executes_an_interpreter_in_its_own_file_system(tmp_path, install_hook):
    (tmp_path / "proc/1").mkdir(parents=True)
    (tmp_path / "proc/1/root").symlink_to("/")
    python = tmp_path / "python3.11"
    python.write_text("#!/bin/sh\necho Python 3.9.21\n")
    python.chmod(0o755)
    assert "is Python 3.9" in install_hook(python).err
