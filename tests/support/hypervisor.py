"""A fake hypervisor in a directory: fake QEMU processes and libvirt's status files."""

import errno
import fcntl
import hashlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from pathlib import Path

from corepair.agents.node.cookies import (
    _CREATE,
    _SHARE_FROM,
    _SHARE_TO,
    THREAD_EXITED,
    CookieAssignment,
    CoreScheduler,
)
from corepair.agents.node.leaks import _SAFE_STATUSES
from corepair.agents.protocol import HostPolicy, VMPolicy

CPU = "sys/devices/system/cpu"
NO_LEAKS = dict.fromkeys(_SAFE_STATUSES, "Not affected")
MDS_LEAK = "Mitigation: Clear CPU buffers; SMT vulnerable"
_VHOST_SET_OWNER, _VHOST_SET_FORK_FROM_OWNER = 0xAF01, 0x4001AF84


def write_files(root, files):
    for name, text in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return Path(root)


def write_cpus(root, cores, **leaks):
    files = {f"{CPU}/online": ",".join(str(cpu) for core in cores for cpu in core)}
    for core in cores:
        for cpu in core:
            files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = ",".join(map(str, core))
    for name, status in (NO_LEAKS | leaks).items():
        files[f"{CPU}/vulnerabilities/{name}"] = status + "\n"
    return write_files(root, files)


def mask_cpu_vulnerabilities(**leaks):
    """The guest's emulated CPU has no microcode against MDS, so it would serve only `host`."""
    cover, directory = Path("/run/vulnerabilities"), Path("/", CPU, "vulnerabilities")
    if not cover.exists():
        assert os.environ.get("COREPAIR_IN_GUEST")
        shutil.copytree(directory, "/run/real-vulnerabilities")
        cover.mkdir()
        subprocess.run(["/run/busybox", "mount", "--bind", cover, directory], check=True)
    write_files(cover, NO_LEAKS | leaks)


class FakeKernel(CoreScheduler):
    """Cookies in a table, for machines without core scheduling. The kernel suite runs the same
    tests on the real thing."""

    def __init__(self):
        self.cookies = {}
        self.error = 0
        self._numbers = itertools.count(1)

    def read_cookies(self, threads):
        threads = [thread or threading.get_native_id() for thread in threads]
        return [
            -self.error
            or (self.cookies.get(thread, 0) if Path(f"/proc/{thread}").exists() else THREAD_EXITED)
            for thread in threads
        ]

    def _call_prctl(self, command, thread):
        own = threading.get_native_id()
        if self.error or not Path(f"/proc/{thread or own}").exists():
            return self.error or errno.ESRCH
        if command == _CREATE:
            self.cookies[thread or own] = next(self._numbers)
        elif command == _SHARE_FROM:
            self.cookies[own] = self.cookies.get(thread, 0)
        elif command == _SHARE_TO:
            self.cookies[thread] = self.cookies.get(own, 0)
        return 0


def run_busy_loop():
    while True:
        hashlib.pbkdf2_hmac("sha1", b"", b"", 2**30)  # It releases the GIL.


def _serve_commands(channel, user, work):
    """Runs in the forked process. Answers each command with the id of what it made."""
    if user is not None:
        os.setuid(user)
    stops = {}

    while tokens := channel.recv(100).decode().split():
        created_id = 0
        if tokens[0] in ("idle", "busy"):
            stop = threading.Event()
            thread = threading.Thread(
                target=work if tokens[0] == "busy" else stop.wait, daemon=True
            )
            thread.start()
            created_id = thread.native_id
            stops[created_id] = stop
        elif tokens[0] == "end":
            stops[int(tokens[1])].set()
            while Path(f"/proc/self/task/{tokens[1]}").exists():
                os.sched_yield()
        elif tokens[0] == "vhost":
            device = os.open("/dev/vhost-net", os.O_RDWR)
            fcntl.ioctl(device, _VHOST_SET_FORK_FROM_OWNER, bytes([int(tokens[1])]))
            fcntl.ioctl(device, _VHOST_SET_OWNER)
        elif (created_id := os.fork()) == 0:
            channel.close()
            signal.pause()
        channel.send(str(created_id).encode())


class FakeProcess:
    """A process with threads, made by forking because an emulated guest starts Python slowly."""

    def __init__(self, user=None, work=run_busy_loop):
        self._channel, child_socket = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                os.closerange(0, child_socket.fileno())
                os.closerange(child_socket.fileno() + 1, 4096)
                _serve_commands(child_socket, user, work)
            finally:
                os._exit(0)
        child_socket.close()
        os.setpgid(self.pid, self.pid)
        self.children = []

    def _send_command(self, command):
        self._channel.send(command.encode())
        return int(self._channel.recv(100))

    def start_thread(self, busy=False):
        return self._send_command("busy" if busy else "idle")

    def end_thread(self, thread):
        self._send_command(f"end {thread}")

    def start_vhost_worker(self, kernel_thread):
        """Kernels before 6.4 make it a kernel thread, and later ones a thread of the process."""
        self._send_command(f"vhost {int(not kernel_thread)}")

    def start_child(self):
        self.children.append(self._send_command("child"))
        return self.children[-1]

    @property
    def threads(self):
        return sorted(int(t.name) for t in Path(f"/proc/{self.pid}/task").iterdir()) + self.children

    def kill(self):
        if self._channel.fileno() >= 0:
            os.killpg(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._channel.close()


class FakeVM(FakeProcess):
    def __init__(
        self,
        directory,
        name,
        vcpus=2,
        *,
        project=None,
        guest_threads=1,
        work=None,
        user=None,
        id=None,
    ):
        """With `work`, each vCPU runs that for ever."""
        super().__init__(user, work)
        self.name, self.id = name, id or str(uuid.uuid4())
        self.project, self.guest_threads = project, guest_threads
        self.status_file = directory / f"{name}.xml"
        self.vcpus = [self.start_thread(busy=bool(work)) for _ in range(vcpus)]
        self.write_status()

    @property
    def domain_xml(self):
        nova = (
            '<metadata><nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/1.1">'
            f'<nova:owner><nova:project uuid="{self.project}"/></nova:owner>'
            "</nova:instance></metadata>"
        )
        return (
            f"<domain type='kvm'><name>{self.name}</name><uuid>{self.id}</uuid>"
            f"{nova if self.project else ''}<memory unit='KiB'>1048576</memory>"
            f"<vcpu>{len(self.vcpus)}</vcpu>"
            f"<cpu><topology threads='{self.guest_threads}'/></cpu></domain>"
        )

    def write_status(self):
        vcpus = "".join(f"<vcpu id='{n}' pid='{thread}'/>" for n, thread in enumerate(self.vcpus))
        draft = self.status_file.with_suffix(".new")
        draft.write_text(
            f"<domstatus state='running' pid='{self.pid}'><vcpus>{vcpus}</vcpus>"
            f"{self.domain_xml}</domstatus>"
        )
        draft.replace(self.status_file)

    def plug_vcpu(self):
        self.vcpus.append(self.start_thread())
        self.write_status()

    def build_policy_entry(self, boundary, tenant="acme", **overrides):
        return VMPolicy(self.id, tenant, boundary, **overrides)


def build_policy(*vms, adopted=True, serial=1, lineage="first", **overrides):
    return HostPolicy(lineage, serial, adopted, vms, **overrides)


class Hypervisor:
    """Uses the real kernel and its CPUs, or a `FakeKernel` and two simulated SMT cores."""

    def __init__(self, root, kernel):
        self.root, self.kernel = Path(root), kernel
        self.state_directory = self.root / "state"
        self.status_directory = self.root / "run/libvirt/qemu"
        for directory in (self.state_directory, self.status_directory):
            directory.mkdir(parents=True)
        (self.root / "proc").symlink_to("/proc")
        if isinstance(kernel, FakeKernel):
            write_cpus(self.root, [(0, 1), (2, 3)])
        else:
            (self.root / "sys").symlink_to("/sys")
            mask_cpu_vulnerabilities()
        self._processes = []

    def start_vm(self, *arguments, **options):
        self._processes.append(FakeVM(self.status_directory, *arguments, **options))
        return self._processes[-1]

    def start_host_task(self):
        self._processes.append(FakeProcess())
        return self._processes[-1]

    def read_cookies(self, *owners):
        """The set of cookies that these processes and threads hold."""
        return set(self.kernel.read_cookies(self._list_threads(owners)))

    def set_cookie(self, *owners, like=None):
        """One new cookie for them all, or that of the thread `like`."""
        cookie = self.kernel.read_cookies([like])[0] if like else 0
        assert not self.kernel.assign_cookies(
            [CookieAssignment(self._list_threads(owners), like, cookie)], lambda _: True
        )

    def _list_threads(self, owners):
        return [
            t for owner in owners for t in ([owner] if isinstance(owner, int) else owner.threads)
        ]

    def close(self):
        for process in self._processes:
            process.kill()
