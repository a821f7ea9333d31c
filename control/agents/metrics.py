"""Metrics of the node agents."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from sqlalchemy import func, select

from corepair.control.agents.heartbeat_monitor import read_mass_timeout_start
from corepair.control.db.tables.agents import agents
from corepair.control.runtime.metrics import build_gauge, build_labeled_gauge
from corepair.control.service import Service
from corepair.control.state.records import AgentState


def collect_agent_metrics(service: Service) -> Iterator[Metric]:
    with service.store.open_view() as cache:
        state_counts = Counter(host.agent for host in cache.hosts.values())
    host_counts = {state: state_counts[state] for state in get_args(AgentState)}
    yield build_labeled_gauge("agents", "Hosts, by their agent's state", "state", host_counts)
    with service.database.read() as connection:
        is_mass_timeout = read_mass_timeout_start(connection) is not None
        unconfirmed_count = connection.scalar(select(func.count(agents.c.held_lineage))) or 0
    yield build_gauge(
        "agents_mass_silence",
        "Whether the heartbeats of most agents timed out together",
        is_mass_timeout and state_counts["live"] > 0,
    )
    yield build_gauge(
        "agents_unconfirmed", "Agents with a newer policy than the database", unconfirmed_count
    )
