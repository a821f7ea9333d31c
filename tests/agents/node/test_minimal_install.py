"""The agent installs and runs with no library but requests."""

import json
import os
import shutil
import signal
import subprocess
import sys
import venv
from importlib import import_module
from pathlib import Path

import pytest

from corepair.agents.node.install import HOOK_PATH
from corepair.agents.node.state import StateDirectory
from support.hypervisor import build_policy, write_cpus
from support.prerequisites import REPOSITORY
from support.servers import wait_until

pytestmark = pytest.mark.packaging

REQUESTS = ("requests", "urllib3", "idna", "certifi", "charset_normalizer")
MINIMAL_ENVIRONMENT = {"PATH": os.environ["PATH"]}


def test_agent_and_its_hook_run_from_an_install_without_dependencies(hypervisor, tmp_path):
    source, venv_directory = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        REPOSITORY / "src",
        source / "src",
        ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"),
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    venv.create(venv_directory)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv_directory / "bin/python",
        "install",
        "--quiet",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([*pip, "--no-compile", "--no-deps", source], check=True, env=environment)
    [packages] = venv_directory.glob("lib/*/site-packages")
    for name in REQUESTS:
        (packages / name).symlink_to(Path(import_module(name).__file__).parent)
    shutil.rmtree(source)

    write_cpus(hypervisor.root, [(0,), (1,)], mds="Vulnerable")
    vm, state = hypervisor.start_vm("web"), StateDirectory(hypervisor.state_directory)
    state.save_policy(build_policy(vm.build_policy_entry("vm")))

    def build_command(*arguments):
        paths = ["--sysroot", hypervisor.root, "--state-dir", state.path]
        return [venv_directory / "bin/corepair-agent", *arguments, *paths]

    subprocess.run(build_command("install"), check=True, env=MINIMAL_ENVIRONMENT)
    hook = [hypervisor.root / HOOK_PATH, "web", "started", "begin", "-"]
    assert (
        subprocess.run(hook, input=vm.domain_xml.encode(), env=MINIMAL_ENVIRONMENT).returncode == 1
    )
    status = subprocess.run(
        build_command("status", "--json"), capture_output=True, env=MINIMAL_ENVIRONMENT
    )
    assert json.loads(status.stdout)["vms"]["web"]["isolation"] == "violated"
    with subprocess.Popen(
        build_command("run"), stderr=subprocess.PIPE, text=True, env=MINIMAL_ENVIRONMENT
    ) as running:
        try:
            assert any("is violated" in line for line in running.stderr)
            wait_until(state.is_running)
            assert subprocess.run(build_command("run"), env=MINIMAL_ENVIRONMENT).returncode == 2
        finally:
            running.send_signal(signal.SIGTERM)
        assert running.wait() == 0
