"""Runs checks as root in an emulated guest that has two SMT cores and core scheduling.

The guest shows what the scheduler does, not speed or leaks. A boot is slow, so checks share one.
COREPAIR_GUEST_CHECKS narrows them, as pytest's -k does.
"""

import ast
import compileall
import os
import shlex
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.prerequisites import REPOSITORY, find_program
from support.servers import Server
from support.tunnel import Tunnel

KERNEL_DIRECTORY = REPOSITORY / "tests/agents/kernel"
CHECK_FILES = (
    REPOSITORY / "tests/agents/node/test_enforcement.py",
    KERNEL_DIRECTORY / "check_scheduling.py",
    KERNEL_DIRECTORY / "check_hypervisor.py",
)
JOB = Path("/run/job")
"""Where the guest sees the directory that it shares with the tests outside."""
TIMEOUT_S = 1500


@dataclass(frozen=True)
class Results:
    directory: Path
    failures: dict


def list_check_names():
    return [
        node.name
        for path in CHECK_FILES
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]


def get_kernel_image():
    if named := os.environ.get("COREPAIR_TEST_KERNEL"):
        return Path(named)
    if (shared := os.environ.get("COREPAIR_SHARED")) and Path(
        shared, "labs/kernel/bzImage"
    ).exists():
        return Path(shared, "labs/kernel/bzImage")
    built = Path(os.environ.get("CI_CACHE") or Path.home() / ".cache/corepair", "bzImage")
    if not built.exists():
        for name in ("gcc", "make", "flex", "bison", "bc"):
            find_program(name, f"{name}, or set COREPAIR_TEST_KERNEL")
        subprocess.run([KERNEL_DIRECTORY / "build-kernel.sh", built], check=True)
    return built


def run_in_guest(command, directory, service_port=None):
    """Returns what it printed, and the guest's console."""
    qemu, busybox = (
        find_program("qemu-system-x86_64", "qemu-system-x86"),
        find_program("busybox", "busybox-static"),
    )
    initrd = directory / "initrd"
    initrd.mkdir()
    shutil.copy(busybox, initrd / "busybox")
    shutil.copy(KERNEL_DIRECTORY / "init.sh", initrd / "init")
    archive = [busybox, "cpio", "-o", "-H", "newc", "-F", "../initrd.cpio"]
    subprocess.run(archive, input=b"busybox\ninit\n", cwd=initrd, check=True, capture_output=True)
    # Compiling is far slower in the guest.
    for part in (REPOSITORY / "src/corepair").iterdir():
        compileall.compile_dir(part, quiet=2)
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "LANG": "C.UTF-8",
        "PYTHONPATH": f"{REPOSITORY / 'src'}:{REPOSITORY / 'tests'}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "COREPAIR_IN_GUEST": "1",
    }
    arguments = [
        "env",
        *(f"{key}={value}" for key, value in environment.items()),
        *map(str, command),
    ]
    (directory / "command").write_text(
        f"cd {shlex.quote(str(REPOSITORY))} && exec {shlex.join(arguments)}\n"
    )
    # One thread takes turns on the four CPUs. With one each, siblings spin on their core's lock
    # whenever a loaded machine sets its holder aside, and a VM takes minutes to start.
    options = f"""
        -nodefaults -no-user-config -display none -no-reboot -nic none -accel tcg,thread=single
        -M pc -cpu Nehalem,-hypervisor -smp 4,sockets=1,cores=2,threads=2 -m 2048
        -kernel {shlex.quote(str(get_kernel_image().resolve()))} -initrd initrd.cpio
        -serial file:console
        -append 'console=ttyS0 quiet panic=-1 tsc=reliable no_timer_check'
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap
        -virtfs local,path=.,mount_tag=job,security_model=none
    """
    (directory / "output").touch()
    host_socket, guest_socket = socket.socketpair()
    with host_socket, guest_socket:
        Tunnel(host_socket.makefile("rb"), host_socket.makefile("wb"), service_port)
        options += f"-chardev socket,id=tunnel,fd={guest_socket.fileno()} -device virtio-serial "
        options += "-device virtserialport,chardev=tunnel"
        subprocess.run(
            [qemu, *shlex.split(options)],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            pass_fds=[guest_socket.fileno()],
            timeout=TIMEOUT_S,
            check=True,
        )
    return (directory / "output").read_text(), (directory / "console").read_text(errors="replace")


def get_service_url():
    """Inside the guest: where the `corepair serve` that runs outside it can be reached."""
    [port] = Path("/dev").glob("vport*p1")
    descriptor = os.open(port, os.O_RDWR)
    tunnel = Tunnel(os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb"))
    return f"http://127.0.0.1:{tunnel.start_listener()}"


def run_checks(directory, only=None):
    if not (shutil.which("libvirtd", path="/usr/sbin:/usr/bin") and shutil.which("virsh")):
        pytest.skip("install libvirt-daemon, libvirt-daemon-driver-qemu and libvirt-clients")
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir", REPOSITORY, "-v"]
    command += ["--noconftest", "-p", "support.agent_fixtures", "-p", "no:cacheprovider"]
    command += ["--import-mode=importlib", "--tb=short", "--durations=15", "--basetemp=/run/pytest"]
    command += ["-k", only or os.environ.get("COREPAIR_GUEST_CHECKS", "")]
    command += [f"--junitxml={JOB}/junit.xml", *CHECK_FILES]
    server = Server(
        f"sqlite:///{directory}/corepair.db", directory, COREPAIR_EMBEDDED_SCHEDULER="false"
    )
    try:
        output, console = run_in_guest(command, directory, server.start().port)
    finally:
        server.stop()
    assert (directory / "junit.xml").exists(), output + console
    failures = dict.fromkeys(list_check_names(), f"it did not run:\n{output[-3000:]}")
    for case in ElementTree.parse(directory / "junit.xml").iter("testcase"):
        faults = [element for element in case if element.tag in ("failure", "error", "skipped")]
        failures[case.get("name")] = (
            "\n".join(f"{f.get('message')}\n{f.text}" for f in faults) or None
        )
    return Results(directory, failures)
