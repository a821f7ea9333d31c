"""Builds and versions each host's policy.

The serial increases only when the agent is sent a different policy. An agent with a higher serial
or another lineage therefore got its policy from database state that has been lost. Until an admin
confirms, the serial is frozen and the agent applies only stricter settings.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, select

from corepair.agents.protocol import HostPolicy, VMPolicy
from corepair.control.agents.measurement import get_accepted_leaks
from corepair.control.agents.repository import find_agent_row, lock_agent_row, update_agent_row
from corepair.control.agents.settings import AgentSettings
from corepair.control.db.tables.agents import agents
from corepair.control.errors import Problem, build_not_found_error
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import VMRecord


@dataclass(frozen=True, slots=True)
class PolicyVersion:
    lineage: str
    serial: int


@dataclass(frozen=True, slots=True)
class PolicyResponse:
    policy: HostPolicy
    host_revision: int | None
    """The host's revision in the cache when the policy was built.

    It is current until that changes.
    """
    unconfirmed: bool


def build_vm_policy(record: VMRecord, host: str) -> VMPolicy:
    vm = record.get_vm_on_host(host)
    # A tenant-chosen name could match any libvirt domain and add it to the tenant's trust domain.
    domain = None if record.origin in ("nova", "tenant") else record.key
    return VMPolicy(record.id, vm.tenant, vm.boundary, vm.paired, vm.dedicated, domain, vm.promised)


def _compute_digest(*content: object) -> str:
    return hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:32]


def _build_policy(cache: FleetCache, host: str, settings: AgentSettings) -> tuple[HostPolicy, str]:
    record = cache.hosts.get(host)
    vms = [vm for _, vm in sorted(cache.vms_by_host.get(host, {}).items())]
    policy = HostPolicy(
        lineage="",
        serial=0,
        adopted=record is not None and record.adopted,
        vms=tuple(build_vm_policy(vm, host) for vm in vms),
        report_interval_s=settings.agent_report_seconds,
        sample_interval_s=settings.agent_sample_seconds,
        accepted_leaks=get_accepted_leaks(record),
    )
    # A VM's verdict is cleared when it migrates or changes state. A new tag triggers a new report.
    return policy, _compute_digest(policy, [(vm.state, vm.host) for vm in vms])


def _get_row_updates(
    row: Row[Any], agent_version: PolicyVersion | None, digest: str
) -> dict[str, Any]:
    values: dict[str, Any] = {"held_lineage": None, "held_serial": None}
    is_same_lineage = agent_version is not None and agent_version.lineage == row.lineage
    if agent_version is not None and (
        agent_version.serial > row.serial
        if is_same_lineage
        else agent_version.lineage != row.supersedes
    ):
        values = {"held_lineage": agent_version.lineage, "held_serial": agent_version.serial}
    elif digest != row.policy_digest:
        values |= {"serial": row.serial + 1, "policy_digest": digest}
    if is_same_lineage:
        values["supersedes"] = None
    return {key: value for key, value in values.items() if getattr(row, key) != value}


def issue_policy(
    service: Service, host: str, agent_version: PolicyVersion | None, *, waited: bool
) -> PolicyResponse:
    """Call only for the host's own agent, as the serial counts the policies sent to it.

    With `waited`, the agent may have been deleted during the long poll, so its row is not
    recreated.
    """
    with service.store.open_view() as cache:
        policy, digest = _build_policy(cache, host, service.get_settings(AgentSettings))
        host_revision = cache.host_revisions.get(host)
    with service.database.read() as connection:
        row = find_agent_row(connection, host)
    if row is None and waited:
        raise Problem("unauthenticated", "the token was revoked")
    if row is None or _get_row_updates(row, agent_version, digest):
        with service.database.write() as connection:
            row = lock_agent_row(connection, host)
            if updates := _get_row_updates(row, agent_version, digest):
                update_agent_row(connection, host, **updates)
                if updates.get("held_lineage"):
                    write_audit_entry(
                        connection, "system", "agent.holds_newer_policy", host, **updates
                    )
                row = lock_agent_row(connection, host)
    policy = replace(
        policy,
        lineage=row.lineage,
        serial=row.serial,
        supersedes=row.supersedes,
        tag=_compute_digest(digest, row.lineage, row.serial, row.supersedes),
    )
    return PolicyResponse(policy, host_revision, row.held_lineage is not None)


def confirm_policy(connection: Connection, actor: str, hosts: Sequence[str] | None) -> list[str]:
    """Let the agents of `hosts` (None: all) apply this database's policy.

    Returns those that were awaiting confirmation.
    """
    if hosts is None:
        waiting = select(agents.c.host).where(agents.c.held_lineage.is_not(None))
        hosts = connection.scalars(waiting).all()
    confirmed = []
    for host in sorted(set(hosts)):
        if find_agent_row(connection, host) is None:
            raise build_not_found_error("agent", host)
        row = lock_agent_row(connection, host)
        if row.held_lineage is not None:
            update_agent_row(
                connection,
                host,
                serial=max(row.serial, row.held_serial) + 1,
                supersedes=None if row.held_lineage == row.lineage else row.held_lineage,
                held_lineage=None,
                held_serial=None,
            )
            write_audit_entry(connection, actor, "agent.confirm_policy", host)
            confirmed.append(host)
    return confirmed
