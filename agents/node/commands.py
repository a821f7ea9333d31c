"""The agent's commands. Each docstring is the command's help text.

Those that call the service import `requests` themselves, so that the others work without it.
"""

import json
import logging
import os
import signal
import socket
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from corepair.agents.node import install as installer
from corepair.agents.node.cookies import CoreScheduler
from corepair.agents.node.doctor import build_host_report
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.hardware import Hardware, read_hardware
from corepair.agents.node.hook_python import check_hook_python
from corepair.agents.node.libvirt import read_sched_core_setting
from corepair.agents.node.state import StateDirectory
from corepair.agents.protocol import Finding
from corepair.placement.errors import InputError
from corepair.placement.host_names import HostNameResolver
from corepair.placement.model import BOUNDARIES


def _print_result(arguments: Namespace, document: object, lines: Iterable[str]) -> None:
    if arguments.json:
        print(json.dumps(document, indent=2))
        return
    for line in lines:
        print("".join(character if character.isprintable() else "?" for character in line))


def _list_served_boundaries(hardware: Hardware) -> list[str]:
    return [boundary for boundary in BOUNDARIES if boundary in hardware.served_boundaries]


def _format_cpus(hardware: Hardware) -> str:
    topology = hardware.topology
    return (
        f"{topology.cores} cores, {topology.threads} threads, SMT {'on' if topology.smt else 'off'}"
    )


def inspect_host(arguments: Namespace) -> int:
    """show the cores, their siblings, the CPU's leaks and whether the kernel has core scheduling"""
    # The kernel probe applies only to the running system, not to a copied sysfs tree.
    is_running_system = arguments.sysroot.resolve() == Path("/")
    hardware = read_hardware(
        arguments.sysroot, CoreScheduler().probe_support() if is_running_system else "unsupported"
    )
    topology = hardware.topology
    is_boundary_known = is_running_system or not topology.smt
    served = _list_served_boundaries(hardware) if is_boundary_known else None
    document = {
        "cores": topology.cores,
        "threads": topology.threads,
        "siblings": topology.siblings,
        "threads_per_core": topology.threads_per_core,
        "single_cores": topology.single_cores,
        "smt": topology.smt,
        "smt_control": hardware.smt_control or None,
        "smt_leaks": bool(hardware.leaks),
        "mitigated": not hardware.unmitigated,
        "leaks": {leak.name: leak.status or None for leak in hardware.leaks},
        "memory_mb": hardware.memory_mb or None,
        "core_scheduling": hardware.core_scheduling if is_running_system else None,
        "boundary": hardware.boundary if is_boundary_known else None,
        "serves": served,
    }
    support = hardware.core_scheduling.replace("_", " ") if is_running_system else "not probed"
    siblings = " ".join(",".join(map(str, core)) for core in topology.siblings)
    lines = [
        f"CPUs             {_format_cpus(hardware)}",
        *textwrap.wrap(
            siblings, 100, initial_indent="Siblings" + " " * 9, subsequent_indent=" " * 17
        ),
        f"Core scheduling  {support}",
        f"Serves           {', '.join(served) if served is not None else 'depends on the kernel'}",
        f"Sibling leaks    {'possible' if hardware.leaks else 'none known'}",
        *(f"  {leak.name}: {leak.status or 'not reported'}" for leak in hardware.leaks),
    ]
    _print_result(arguments, document, lines)
    return 0


def diagnose_host(arguments: Namespace) -> int:
    """list the boundaries that this host serves, its exposures, and how to fix each"""
    enforcer, state = Enforcer(arguments.sysroot), StateDirectory(arguments.state_dir)
    findings, policy, released = [], None, False
    try:
        policy, released = state.load_policy(), state.released
        if state.load_credentials() is None:
            fix = "run `corepair-agent enrol --server URL`, then start the agent"
            findings.append(Finding("not_enrolled", "this host is not enrolled", fix))
        elif not state.is_running():
            fix = "run `systemctl enable --now corepair-agent`"
            findings.append(Finding("not_running", "the agent is not running", fix))
        elif policy is None or not policy.adopted:
            fix = "run `corepair hosts adopt NAME` as an admin"
            findings.append(
                Finding("not_adopted", "the host is not adopted, so only observed", fix)
            )
    except (InputError, PermissionError) as error:
        fix = "run as root; a running agent writes its policy again by itself"
        findings.append(Finding("state_unreadable", str(error), fix))
    enforcer.discover_guests(policy)
    findings = [*build_host_report(enforcer, released=released).findings, *findings]
    served = _list_served_boundaries(enforcer.hardware)
    lines = [f"{_format_cpus(enforcer.hardware)}. This host can serve: {', '.join(served)}."]
    for finding in findings:
        lines += ["", *textwrap.wrap(f"{finding.code}: {finding.summary}.", 100)]
        lines += textwrap.wrap(
            f"{finding.fix}.", 100, initial_indent="  Fix: ", subsequent_indent=" " * 7
        )
    document = {
        "boundary": enforcer.hardware.boundary,
        "serves": served,
        "findings": [asdict(finding) for finding in findings],
    }
    _print_result(arguments, document, lines if findings else [*lines, "Nothing needs fixing."])
    return 1 if findings else 0


def show_status(arguments: Namespace) -> int:
    """check every VM's cookies against the cached policy, without changing them"""
    enforcer, state = Enforcer(arguments.sysroot), StateDirectory(arguments.state_dir)
    with ExitStack() as stack:
        if state.path.exists():
            stack.enter_context(state.hold_lock())
        verdicts = enforcer.run_pass(state.load_policy(), repair=False, released=state.released)
    if enforcer.status_directory.error:
        raise InputError(f"{enforcer.status_directory.error}; run as root")
    vms = {
        name: {"id": None, "boundary": None, "isolation": "unprotected", "reason": reason}
        for name, reason in enforcer.status_directory.unreadable.items()
    }
    for name, verdict in verdicts.items():
        policy = enforcer.guests[name].policy
        vms[name] = {
            "id": policy.name if policy else None,
            "boundary": policy.boundary if policy else None,
            "isolation": verdict.isolation,
            "reason": verdict.reason,
        }
    row_format = f"{{:{max(map(len, vms), default=1)}}}  {{:7}}  {{:11}}  {{}}"
    lines = [
        row_format.format(name, vm["boundary"] or "unknown", vm["isolation"], vm["reason"] or "")
        for name, vm in sorted(vms.items())
    ]
    _print_result(
        arguments, {"vms": vms}, [line.rstrip() for line in lines] or ["No VM is running."]
    )
    return int(any(vm["isolation"] != "enforced" for vm in vms.values()))


def run_daemon(arguments: Namespace) -> int:
    """enforce, verify and report until stopped"""
    from corepair.agents.node.daemon import Daemon

    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    enforcer, state = Enforcer(arguments.sysroot), StateDirectory(arguments.state_dir)
    enforcer.discover_guests(None)
    state.create_directory()
    if state.is_running():
        raise InputError(f"another agent is running on {state.path}")
    with state.hold_lock("run"):
        daemon = Daemon(enforcer, state)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: daemon.stop())
        daemon.run()
    return 0


def install_agent(arguments: Namespace) -> int:
    """write libvirt's hook and the systemd unit"""
    root, state, python = arguments.sysroot, arguments.state_dir, arguments.hook_python
    if python and not python.is_absolute():
        raise InputError("--hook-python takes an absolute path, as libvirt sees it")
    if python:
        check_hook_python(root, python)
    if arguments.destination is None or python:
        StateDirectory(state).create_directory()
    steps = ["Restart libvirtd or virtqemud so that it finds the hook; VMs keep running."]
    if python:
        paths = installer.install_from_container(arguments.destination or root, state, python)
    else:
        paths = installer.install_hook_and_unit(arguments.destination or root, root, state)
        steps.append("Then: systemctl daemon-reload && systemctl enable --now corepair-agent")
    lines = [*(f"Wrote {path}" for path in paths), *steps]
    _print_result(arguments, {"written": list(map(str, paths))}, lines)
    return 0


@contextmanager
def _translate_service_errors() -> Iterator[None]:
    from corepair.agents.client import ServiceError

    try:
        yield
    except ServiceError as error:
        raise InputError(str(error)) from None


def enrol_host(arguments: Namespace) -> int:
    """exchange an enrolment token for this host's own; does nothing if it already has one"""
    from corepair.agents.node import enrolment

    state = StateDirectory(arguments.state_dir)
    host = arguments.host or socket.gethostname()
    if not arguments.server:
        raise InputError("name the service with --server or COREPAIR_SERVER")
    if not arguments.force and (credentials := state.load_credentials()):
        # The service may know the host under an alias.
        if credentials.server != arguments.server.rstrip("/") or not HostNameResolver(
            [credentials.host]
        ).resolve_name(host):
            raise InputError(
                f"already enrolled as {credentials.host} at {credentials.server}; pass --force"
            )
        _print_result(
            arguments,
            {"host": credentials.host, "changed": False},
            [f"Already enrolled as {credentials.host}."],
        )
        return 0
    secret = os.environ.get("COREPAIR_ENROLMENT_TOKEN", "")
    if arguments.token_file:
        secret = arguments.token_file.read_text(encoding="utf-8-sig", errors="replace")
    if not secret.strip():
        raise InputError("give the enrolment token in --token-file or COREPAIR_ENROLMENT_TOKEN")
    with _translate_service_errors():
        host = enrolment.enrol_host(
            state,
            arguments.server,
            host,
            secret.strip(),
            ca_file=arguments.ca_file,
            allow_http=arguments.allow_http,
        )
    _print_result(arguments, {"host": host, "changed": True}, [f"Enrolled as {host}."])
    return 0


def rotate_token(arguments: Namespace) -> int:
    """replace this host's token; the running agent reloads it"""
    from corepair.agents.node import enrolment

    with _translate_service_errors():
        enrolment.rotate_token(StateDirectory(arguments.state_dir))
    _print_result(arguments, {"rotated": True}, ["The token was replaced."])
    return 0


def release_host(arguments: Namespace) -> int:
    """stop enforcing, and remove the agent's cookies without restarting a guest"""
    enforcer, state = Enforcer(arguments.sysroot), StateDirectory(arguments.state_dir)
    keep_cookies = not arguments.all and read_sched_core_setting(arguments.sysroot) != "none"
    state.create_directory()
    with state.hold_lock():
        state.released_file.touch()
        errors = enforcer.release_cookies(keep_one_each=keep_cookies)
    if enforcer.status_directory.error:
        raise InputError(f"{enforcer.status_directory.error}; run as root")
    failed = {
        name: os.strerror(error) for name, error in errors.items()
    } | enforcer.status_directory.unreadable
    released = sorted(enforcer.guests.keys() - failed.keys())
    lines = [f"Released {len(released)} VMs. `corepair-agent resume` enforces again."]
    if keep_cookies:
        lines.append(
            "Each keeps one cookie, as sched_core in qemu.conf asks; --all removes that too."
        )
    if enforcer.hardware.core_scheduling == "smt_off":
        lines.append("No cookie can be removed while SMT is off; release again if it is turned on.")
    lines += [f"Not released: {name}: {reason}" for name, reason in failed.items()]
    _print_result(arguments, {"released": released, "failed": failed}, lines)
    return 1 if failed else 0


def resume_enforcement(arguments: Namespace) -> int:
    """enforce again after a release"""
    StateDirectory(arguments.state_dir).released_file.unlink(missing_ok=True)
    _print_result(arguments, {"released": False}, ["The agent enforces again from its next pass."])
    return 0
