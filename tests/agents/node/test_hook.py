"""The installed hook, run as libvirt runs it, and the installed unit."""

import io
import shutil
import subprocess
import sys

import pytest

from corepair.agents.node import hook as hook_module
from corepair.agents.node.install import HOOK_PATH, UNIT_PATH, get_hook_error, install_hook_and_unit
from corepair.agents.node.state import StateDirectory
from support.hypervisor import build_policy, write_cpus
from support.prerequisites import find_program


class Hook:
    """On a host that can keep no boundary but `host`, with a VM that asks for `vm`."""

    def __init__(self, hypervisor):
        write_cpus(hypervisor.root, [(0,), (1,)], mds="Vulnerable")
        install_hook_and_unit(hypervisor.root, hypervisor.root, hypervisor.state_directory)
        self.path, self.state = (
            hypervisor.root / HOOK_PATH,
            StateDirectory(hypervisor.state_directory),
        )
        self.vm = hypervisor.start_vm("web")
        self.state.save_policy(build_policy(self.vm.build_policy_entry("vm")))
        self.replace_text("timeout_s=5", "timeout_s=120")

    def replace_text(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))

    def __call__(self, operation="prepare", phase="begin"):
        result = subprocess.run(
            [self.path, "web", operation, phase, "-"],
            input=self.vm.domain_xml,
            env={"PATH": "/usr/bin:/bin"},
            capture_output=True,
            text=True,
        )
        assert result.stdout == ""
        return result.returncode, result.stderr


@pytest.fixture
def hook(hypervisor):
    return Hook(hypervisor)


@pytest.mark.parametrize("operation", ["prepare", "started"])
def test_start_with_unserved_boundary_is_refused(hook, operation):
    status, message = hook(operation)
    assert status == 1
    assert "cannot keep the boundary of web: the kernel leaves mds unmitigated" in message


@pytest.mark.parametrize("operation", ["prepare", "started"])
def test_retbleed_refuses_only_a_promised_vm_unless_accepted(hook, hypervisor, operation):
    write_cpus(hypervisor.root, [(0,), (1,)], retbleed="Vulnerable")
    assert hook(operation)[0] == 1
    hook.state.save_policy(build_policy(hook.vm.build_policy_entry("vm", promised=False)))
    assert hook(operation) == (0, "")
    hook.state.save_policy(
        build_policy(hook.vm.build_policy_entry("vm"), accepted_leaks=(("retbleed", "Vulnerable"),))
    )
    assert hook(operation) == (0, "")


def test_vm_that_is_already_running_is_never_refused(hook):
    for operation in ("reconnect", "attach", "migrate", "restore", "stopped", "release", "new"):
        assert hook(operation) == hook(operation, "end") == (0, "")


@pytest.mark.parametrize("case", ["unknown", "host", "not adopted", "released", "no cache"])
def test_start_without_enforced_boundary_is_allowed(hook, case):
    vms = (
        []
        if case == "unknown"
        else [hook.vm.build_policy_entry("host" if case == "host" else "vm")]
    )
    hook.state.save_policy(build_policy(*vms, adopted=case != "not adopted"))
    if case == "released":
        hook.state.released_file.touch()
    if case == "no cache":
        hook.state.policy_file.unlink()
    assert hook("prepare") == hook("started") == (0, "")


def test_missing_interpreter_fails_open(hook):
    hook.replace_text("\npython=", "\npython=/missing")
    status, message = hook()
    assert (status, "is let through" in message) == (0, True)


@pytest.mark.parametrize(
    "text", ["", '{"format": 1, "lineage"', '{"format": 1, "vms": 7}', "\0\xff"]
)
def test_corrupt_cache_fails_open(hook, text):
    hook.state.policy_file.write_text(text)
    status, message = hook()
    assert (status, "policy.json is unusable" in message) == (0, True)


def test_hook_failure_is_reported_until_next_success(hook, hypervisor):
    hook.state.policy_file.write_text("{")
    hook()
    assert "ended with status 1" in get_hook_error(hypervisor.root)
    hook.state.save_policy(build_policy())
    hook()
    assert get_hook_error(hypervisor.root) is None


def test_missing_state_directory_fails_open(hook):
    hook.replace_text("\npython=", "\npython=/missing")
    shutil.rmtree(hook.state.path)
    assert hook()[0] == 0


def test_hook_installed_from_a_container_runs_from_its_copy(hook, hypervisor, command, tmp_path):
    (hypervisor.root / UNIT_PATH).unlink()
    (tmp_path / "proc/1").mkdir(parents=True)
    (tmp_path / "proc/1/root").symlink_to("/")
    paths = ("--sysroot", tmp_path, "--destination", hypervisor.root)
    paths += ("--state-dir", hook.state.path)
    assert command("agent", "install", *paths, "--hook-python", sys.executable).status == 0
    assert f"library={hook.state.path}/lib\n" in hook.path.read_text()
    assert not (hypervisor.root / UNIT_PATH).exists()
    hook.replace_text("\nroot=/\n", f"\nroot={hypervisor.root}\n")
    hook.replace_text("timeout_s=5", "timeout_s=120")
    assert "cannot keep the boundary" in hook()[1]


def test_hook_timeout_fails_open(hook):
    hook.replace_text("timeout_s=120", "timeout_s=0.5")
    with hook.state.hold_lock():
        status, message = hook("started")
    assert (status, "is let through" in message) == (0, True)


def test_prepare_refuses_while_lock_is_held(hook):
    with hook.state.hold_lock():
        assert hook("prepare")[0] == 1


def test_new_vm_joins_tenant_cookie_only_if_unshared(hypervisor, monkeypatch):
    peer, other_vm, first, second = (hypervisor.start_vm(name) for name in "abcd")
    tenants = [vm.build_policy_entry("tenant") for vm in (peer, first, second)]
    StateDirectory(hypervisor.state_directory).save_policy(
        build_policy(*tenants, other_vm.build_policy_entry("vm"))
    )

    def start_vm(vm):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(vm.domain_xml.encode())))
        arguments = [str(hypervisor.root), str(hypervisor.state_directory), vm.name, "started"]
        assert hook_module.main(arguments, hypervisor.kernel) == 0
        return hypervisor.read_cookies(vm)

    hypervisor.set_cookie(peer)
    assert start_vm(first) == hypervisor.read_cookies(peer)
    hypervisor.set_cookie(other_vm.vcpus[1], like=peer.pid)
    assert not start_vm(second) & hypervisor.read_cookies(peer, other_vm)


def test_hook_imports_without_site_packages_or_socket():
    script = "import sys, corepair.agents.node.hook; sys.exit('socket' in sys.modules)"
    subprocess.run(
        [sys.executable, "-S", "-c", script],
        check=True,
        cwd=hook_module.__file__.partition("/corepair/agents")[0],
    )


def test_systemd_accepts_the_unit_and_rates_it_as_confined(tmp_path):
    analyze = find_program("systemd-analyze", "systemd")
    install_hook_and_unit(tmp_path, tmp_path / "a root", tmp_path / "100% state")
    verified = subprocess.run(
        [analyze, "verify", tmp_path / UNIT_PATH], capture_output=True, text=True
    )
    assert (verified.returncode, verified.stderr) == (0, "")
    rating = [analyze, "security", "--offline=true", "--threshold=30", tmp_path / UNIT_PATH]
    rated = subprocess.run(rating, capture_output=True, text=True)
    assert rated.returncode == 0, rated.stdout
