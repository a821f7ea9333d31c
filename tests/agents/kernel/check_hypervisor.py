"""A hypervisor's lifecycle, with the real agent, hook, libvirtd and QEMU.

Runs only inside the guest.

Starting these is slow there, so the checks share them and each builds on the one before.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from corepair.agents.client import ServiceClient
from corepair.agents.node.cookies import CookieAssignment, CoreScheduler
from corepair.agents.node.install import HOOK_PATH
from corepair.agents.node.libvirt import parse_status
from corepair.agents.node.main import main as agent_command
from corepair.agents.node.state import DEFAULT_STATE_DIRECTORY, StateDirectory
from support.guest import JOB, get_service_url
from support.hypervisor import CPU, MDS_LEAK, FakeVM, mask_cpu_vulnerabilities, write_files
from support.servers import ADMIN_TOKEN, wait_until

HOST = "smt-guest"
STATUS_DIRECTORY = Path("/run/libvirt/qemu")
LIBVIRTD_CONF = 'auth_unix_rw="none"\nauth_unix_ro="none"\nkeepalive_interval=-1\n'
QEMU_CONF = """user="root"\ngroup="root"\nsecurity_driver="none"\nnamespaces=[]
stdio_handler="file"\ncgroup_controllers=["cpu","cpuacct"]\nremember_owner=0\nseccomp_sandbox=0\n"""
# Its firmware only halts, which keeps a guest inside a guest cheap.
DOMAIN = """<domain type='qemu'><name>{name}</name>{uuid}
<memory unit='MiB'>16</memory><vcpu current='2'>4</vcpu><iothreads>1</iothreads>
<cpu><topology sockets='1' cores='2' threads='2'/></cpu><features><acpi/></features>
<os><type arch='x86_64' machine='pc'>hvm</type><loader type='rom'>/run/halt.bin</loader></os>
<devices><emulator>/usr/bin/qemu-system-x86_64</emulator><controller type='usb' model='none'/>
<memballoon model='none'/></devices></domain>"""


def run_virsh(*arguments, check=True):
    command = ["virsh", "--keepalive-interval=0", "-c", "qemu:///system", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not check or result.returncode == 0, result.stderr
    return result


def read_cookies(name, directory=STATUS_DIRECTORY):
    """The vCPU cookies in order, and the set of cookies of QEMU's other threads."""
    status = parse_status((directory / f"{name}.xml").read_bytes())
    vcpus = list(status.vcpu_threads.values())
    others = {int(task.name) for task in Path(f"/proc/{status.pid}/task").iterdir()} - set(vcpus)
    return CoreScheduler().read_cookies(vcpus), {
        cookie for cookie in CoreScheduler().read_cookies(others) if cookie >= 0
    }


def read_all_cookies(*names):
    return {cookie for name in names for part in read_cookies(name) for cookie in part}


def is_split(name, directory=STATUS_DIRECTORY):
    vcpus, others = read_cookies(name, directory)
    return len(others) == 1 and len({0, *vcpus, *others}) == len(vcpus) + 2


class Deployment:
    def __init__(self):
        self.url = get_service_url()
        # A connection that the service closed as idle may seem open at this end of the tunnel.
        client = ServiceClient(self.url, ADMIN_TOKEN, timeout=120)
        self.call_api = partial(client.request_json, headers={"Connection": "close"})
        self.agent = self.libvirtd = None
        mask_cpu_vulnerabilities()
        Path("/run/halt.bin").write_bytes(b"\xf4" * 65536)
        for name in ("qemu-system-i386", "kvm"):  # libvirt would spend a minute probing them.
            Path("/usr/bin", name).unlink(missing_ok=True)
        subprocess.run(
            "groupadd -r libvirt-qemu; useradd -r -g libvirt-qemu libvirt-qemu", shell=True
        )
        for part in ("lib", "log", "cache"):
            Path("/var", part, "libvirt").mkdir(exist_ok=True)
        self.install_hook()
        self.start_libvirt("none")

    def install_hook(self):
        assert agent_command(["install"]) == 0
        hook = Path("/", HOOK_PATH)
        hook.write_text(hook.read_text().replace("timeout_s=5", "timeout_s=120"))

    def start_libvirt(self, sched_core):
        if self.libvirtd:
            self.libvirtd.terminate()
            self.libvirtd.wait()
        settings = {
            "libvirtd.conf": LIBVIRTD_CONF,
            "qemu.conf": f'{QEMU_CONF}sched_core="{sched_core}"\n',
        }
        write_files("/etc/libvirt", settings)
        self.libvirtd = subprocess.Popen(["libvirtd"], stderr=(JOB / "libvirtd.log").open("a"))
        wait_until(Path("/run/libvirt/libvirt-sock").exists, "libvirtd")
        run_virsh("list")

    def start_agent(self):
        """With the one capability that the systemd unit leaves it."""
        limits = ["setpriv", "--bounding-set=-all,+sys_ptrace", "--no-new-privs"]
        command = [*limits, sys.executable, "-m", "corepair.agents.node", "run"]
        self.agent = subprocess.Popen(command, stderr=(JOB / "agent.log").open("a"))

    def stop_agent(self):
        self.agent.terminate()
        assert self.agent.wait() == 0

    def place_vm(self, name, tenant, **overrides):
        body = {"name": name, "tenant": tenant, "vcpus": 2, "memory_mb": 16, **overrides}
        vm_id = self.call_api("POST", "/v1/vms", body)["id"]
        state = StateDirectory(DEFAULT_STATE_DIRECTORY)
        wait_until(lambda: vm_id in [vm.name for vm in state.load_policy().vms], "the policy")
        return vm_id

    def create_domain(self, name, vm_id=None, check=True):
        path = Path(f"/run/{name}.xml")
        path.write_text(DOMAIN.format(name=name, uuid=f"<uuid>{vm_id}</uuid>" if vm_id else ""))
        return run_virsh("create", path, check=check)

    def get_isolation(self, name):
        return self.call_api("GET", f"/v1/vms/{name}")["isolation"]

    def get_posture(self):
        return self.call_api("GET", f"/v1/agents/{HOST}")

    def get_finding_codes(self):
        return [finding["code"] for finding in self.get_posture()["findings"]]


@pytest.fixture(scope="module")
def deployment():
    return Deployment()


def test_host_is_only_observed_until_adopted(deployment, monkeypatch):
    token = deployment.call_api("POST", "/v1/enrolments", {})["token"]
    monkeypatch.setenv("COREPAIR_ENROLMENT_TOKEN", token)
    assert agent_command(["enrol", "--server", deployment.url]) == 0
    deployment.start_agent()
    deployment.create_domain("stranger")
    wait_until(lambda: deployment.get_posture()["unknown_vms"] == ["stranger"], "the first report")
    wait_until(lambda: deployment.get_posture()["boundary"] == "vm", "the measured boundary")
    assert not deployment.get_posture()["adopted"]
    assert "sched_core_unset" in deployment.get_finding_codes()
    assert read_all_cookies("stranger") == {0}

    declared = {"cores": 2, "memory_mb": 1024, "boundary": "vm", "cpu_ratio": 8}
    deployment.call_api("PUT", f"/v1/hosts/{HOST}", declared)
    deployment.call_api("POST", "/v1/adoptions", {"hosts": [HOST]})
    wait_until(lambda: 0 not in read_all_cookies("stranger"), "the stranger's cookie")
    assert len(read_all_cookies("stranger")) == 1


def test_libvirt_restart_with_broken_hook_keeps_vms_running(deployment):
    hook = Path("/", HOOK_PATH)
    hook.write_text(hook.read_text().replace("\npython=", "\npython=/missing"))
    deployment.start_libvirt("full")
    assert run_virsh("domstate", "stranger").stdout.strip() == "running"
    deployment.install_hook()


def test_hook_applies_boundary_without_daemon(deployment):
    deployment.call_api("PUT", "/v1/tenants/acme", {"tier": "tenant"})
    web, _ = deployment.place_vm("web", "acme"), deployment.place_vm("db", "acme")
    deployment.place_vm("vault", "bank", boundary="process")
    deployment.stop_agent()
    deployment.create_domain("web", web)
    deployment.create_domain("db")
    assert len(read_all_cookies("web", "db")) == 1
    assert not read_all_cookies("web") & {0, *read_all_cookies("stranger")}


def test_hook_refuses_start_with_unserved_boundary(deployment):
    mask_cpu_vulnerabilities(mds=MDS_LEAK)
    refused = deployment.create_domain("vault", check=False)
    mask_cpu_vulnerabilities()
    assert refused.returncode != 0
    assert "cannot keep the boundary of vault" in refused.stderr
    deployment.create_domain("vault")
    assert is_split("vault")


def test_incoming_migration_is_refused_or_isolated(deployment):
    """The target is a second libvirtd, with a host name and a /run/libvirt of its own."""
    identity = 'unix_sock_dir="/run/target"\nhost_uuid="aaaaaaaa-2222-3333-4444-555555555555"\n'
    write_files("/run/target", {"libvirtd.conf": LIBVIRTD_CONF + identity})
    script = """/run/busybox hostname target
        for each in /run /var/lib /var/log; do mount -t tmpfs t $each/libvirt; done
        exec libvirtd -f /run/target/libvirtd.conf -p /run/target/pid"""
    target = subprocess.Popen(
        ["unshare", "-mu", "sh", "-c", script], stderr=(JOB / "target.log").open("a")
    )
    wait_until(Path("/run/target/libvirt-sock").exists, "the target")
    url = "qemu+unix:///system?socket=/run/target/libvirt-sock"
    migrate = (
        "migrate",
        "--live",
        "vault",
        url,
        "tcp://127.0.0.1",
        "--listen-address",
        "127.0.0.1",
    )
    mask_cpu_vulnerabilities(mds=MDS_LEAK)
    refused = run_virsh(*migrate, check=False)
    mask_cpu_vulnerabilities()
    assert "cannot keep the boundary of vault" in refused.stderr
    assert run_virsh("domstate", "vault").stdout.strip() == "running"
    run_virsh(*migrate)
    assert is_split("vault", Path(f"/proc/{target.pid}/root/run/libvirt/qemu"))
    subprocess.run(["virsh", "-c", url, "destroy", "vault"], check=True)
    target.terminate()


def test_tier_change_updates_cookies_and_reports_enforced(deployment):
    before = read_all_cookies("web", "db", "stranger")
    deployment.start_agent()
    wait_until(
        lambda: deployment.get_isolation("web") == deployment.get_isolation("db") == "enforced",
        "a report",
    )
    assert read_all_cookies("web", "db", "stranger") == before

    deployment.call_api("PUT", "/v1/tenants/acme", {"tier": "process"})
    wait_until(lambda: deployment.get_isolation("web") == "enforced", "the new boundary")
    assert is_split("web")
    assert is_split("db")
    assert not read_all_cookies("web") & read_all_cookies("db", "stranger")


def test_drift_is_repaired_and_counted(deployment):
    run_virsh("setvcpus", "web", "3", "--live")
    wait_until(lambda: is_split("web"), "the new vCPU's cookie")
    assert len(read_cookies("web")[0]) == 3
    wait_until(lambda: deployment.get_posture()["repairs"] > 0, "the report of the repair")
    since = deployment.call_api("GET", "/v1/vms/db")["isolation_since"]
    vcpu = parse_status((STATUS_DIRECTORY / "db.xml").read_bytes()).vcpu_threads[0]
    CoreScheduler().assign_cookies([CookieAssignment([vcpu], os.getpid(), 0)], lambda _: True)
    wait_until(lambda: CoreScheduler().read_cookies([vcpu]) != [0], "the repair")
    wait_until(
        lambda: deployment.call_api("GET", "/v1/vms/db")["isolation_since"] > since, "a new since"
    )
    assert is_split("db")
    assert deployment.get_isolation("db") == "enforced"


def test_smt_toggle_updates_boundary_and_cookies(deployment):
    control = Path("/", CPU, "smt/control")
    control.write_text("off")
    try:
        wait_until(
            lambda: deployment.get_posture()["boundary"] == "process", "the measured boundary"
        )
        assert deployment.get_isolation("web") == "enforced"
        wait_until(
            lambda: "sched_core_blocks_libvirt" in deployment.get_finding_codes(), "the finding"
        )
        late = FakeVM(STATUS_DIRECTORY, "late", 1)
    finally:
        control.write_text("on")
    wait_until(lambda: deployment.get_posture()["boundary"] == "vm", "the measured boundary")
    wait_until(
        lambda: 0 not in read_all_cookies("late"), "the cookie of a VM from the time without SMT"
    )
    late.kill()
    late.status_file.unlink()
    assert is_split("web")


def test_release_clears_cookies_and_resume_restores_them(deployment):
    assert agent_command(["release"]) == 0
    assert (len(read_all_cookies("web")), len(read_all_cookies("web", "db") - {0})) == (1, 2)
    assert agent_command(["release", "--all"]) == 0
    wait_until(lambda: deployment.get_isolation("web") == "violated", "the report of the release")
    assert read_all_cookies("web", "db", "stranger") == {0}
    assert run_virsh("domstate", "web").stdout.strip() == "running"
    assert agent_command(["resume"]) == 0
    wait_until(lambda: deployment.get_isolation("web") == "enforced", "enforcement")
    assert is_split("web")
