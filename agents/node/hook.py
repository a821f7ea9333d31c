"""libvirt's hook, as run by hook.sh: apply a new VM's boundary from the cached policy.

It makes no network call and needs only the standard library. hook.sh maps every exit status except
`REFUSED` to success, so a crash here stops no VM.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from corepair.agents.node.cookies import CoreScheduler
from corepair.agents.node.enforcer import Enforcer
from corepair.agents.node.guest import get_joined_domain
from corepair.agents.node.libvirt import parse_domain
from corepair.agents.node.policy import match_domains
from corepair.agents.node.state import StateDirectory
from corepair.agents.protocol import HostPolicy, VMPolicy

REFUSED = 77


def _list_domain_peer_names(policy: HostPolicy, vm: VMPolicy | None) -> set[str]:
    domain = get_joined_domain(vm) if vm else None
    peers = [peer for peer in policy.vms if get_joined_domain(peer) == domain] if domain else []
    return {name for peer in peers for name in (peer.name, peer.domain) if name}


def get_refusal_reason(
    enforcer: Enforcer, state: StateDirectory, name: str, operation: str, xml: bytes
) -> str | None:
    if not state.policy_file.exists():
        return None
    # `prepare` changes no cookie, so it skips the lock, which a hung pass may hold.
    with state.hold_lock() if operation == "started" else nullcontext():
        policy = state.load_policy()
        if policy is None or not policy.adopted or state.released:
            return None
        vm = match_domains(policy, [parse_domain(xml)]).get(name)
        if operation == "prepare":
            return None if vm is None else enforcer.get_start_refusal(policy, vm)
        # Other VMs are then treated as host tasks, whose cookies are also avoided.
        enforcer.status_directory.domain_filter = {name, *_list_domain_peer_names(policy, vm)}
        verdict = enforcer.run_pass(policy, repair={name}).get(name)
    return verdict.reason if verdict and verdict.isolation == "violated" else None


def main(argv: Sequence[str], scheduler: CoreScheduler | None = None) -> int:
    root, state_directory, name, operation = argv
    if operation not in ("prepare", "started"):
        return 0
    enforcer, state = Enforcer(Path(root), scheduler), StateDirectory(Path(state_directory))
    if reason := get_refusal_reason(enforcer, state, name, operation, sys.stdin.buffer.read()):
        print(f"corepair: this host cannot keep the boundary of {name}: {reason}", file=sys.stderr)
        return REFUSED
    return 0
