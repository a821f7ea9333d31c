"""Detects agent heartbeat timeouts, and distinguishes them from an outage of the service."""

import logging
from datetime import datetime, timedelta

from sqlalchemy import Connection, select

from corepair.control.agents.repository import insert_if_absent
from corepair.control.agents.settings import AgentSettings
from corepair.control.db.tables.agents import agent_watch, agents
from corepair.control.service import Service
from corepair.control.state.audit import write_audit_entry
from corepair.control.state.records import replace

log = logging.getLogger(__name__)

CHECKS_PER_TIMEOUT = 18
MAX_MISSED_CHECKS = 4


def get_check_interval_s(settings: AgentSettings) -> float:
    return settings.agent_silent_seconds / CHECKS_PER_TIMEOUT


def read_mass_timeout_start(connection: Connection) -> datetime | None:
    since: datetime | None = connection.scalar(select(agent_watch.c.mass_silence_since))
    return since


def _read_heartbeats_before(connection: Connection, cutoff: datetime) -> dict[str, datetime]:
    query = select(agents.c.host, agents.c.seen_at).where(agents.c.seen_at < cutoff)
    return {row.host: row.seen_at for row in connection.execute(query)}


def check_heartbeats(service: Service) -> list[str]:
    """Mark timed-out agents `silent`, and return their hosts. Runs in every API process.

    Each check shows that the service was up, so a gap between checks counts as its downtime.
    """
    settings, now = service.get_settings(AgentSettings), service.store.clock()
    timeout = timedelta(seconds=settings.agent_silent_seconds)
    with service.store.open_view() as cache:
        live_hosts = {name for name, host in cache.hosts.items() if host.agent == "live"}
    if not live_hosts:
        return []
    with service.database.write() as connection:
        insert_if_absent(connection, agent_watch, id=1, checked_at=now, listening_since=now)
        watch = connection.execute(select(agent_watch).with_for_update()).one()
        listening_since, mass_timeout_at = watch.listening_since, watch.mass_silence_since
        gap_s = (now - watch.checked_at).total_seconds()
        if gap_s > MAX_MISSED_CHECKS * get_check_interval_s(settings):
            listening_since = now
        # Agents that are disconnected together time out at different times, so half the timeout
        # counts as overdue.
        overdue = {}
        if listening_since < now - timeout / 2:
            heartbeats = _read_heartbeats_before(connection, now - timeout / 2)
            overdue = {host: seen_at for host, seen_at in heartbeats.items() if host in live_hosts}
        if len(overdue) < max(len(live_hosts) // 2 + 1, 2):
            if mass_timeout_at is not None:
                # Restart the timeout, so that the remaining agents can reconnect.
                listening_since, mass_timeout_at = now, None
        elif mass_timeout_at is None:
            mass_timeout_at = now
            log.error("%d of %d agents went silent together", len(overdue), len(live_hosts))
            write_audit_entry(
                connection, "system", "agents.mass_silence", "fleet", silent=len(overdue)
            )
        connection.execute(
            agent_watch.update().values(
                checked_at=now, listening_since=listening_since, mass_silence_since=mass_timeout_at
            )
        )
    in_grace = (
        mass_timeout_at and (now - mass_timeout_at).total_seconds() < settings.agent_grace_seconds
    )
    if in_grace or all(
        max(seen_at, listening_since) >= now - timeout for seen_at in overdue.values()
    ):
        return []
    timed_out_hosts = []
    with service.store.open_transaction("system") as transaction:
        for host, seen_at in _read_heartbeats_before(transaction.connection, now - timeout).items():
            record = transaction.cache.hosts.get(host)
            if record is not None and record.agent == "live":
                transaction.put_host(replace(record, agent="silent"), at=seen_at)
                transaction.add_audit_entry("agent.silent", host, seen_at=seen_at)
                timed_out_hosts.append(host)
    if timed_out_hosts:
        log.warning("%d agents are silent, among them %s", len(timed_out_hosts), timed_out_hosts[0])
    return timed_out_hosts
