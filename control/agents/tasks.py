"""The lifespan hook that checks the agents' heartbeats."""

from contextlib import AbstractContextManager

from corepair.control.agents.heartbeat_monitor import check_heartbeats, get_check_interval_s
from corepair.control.agents.settings import AgentSettings
from corepair.control.runtime.threads import run_in_background
from corepair.control.service import Service


def monitor_heartbeats(service: Service) -> AbstractContextManager[None]:
    """Runs in API processes: a worker would also count timeouts while the API is unreachable."""
    interval_seconds = get_check_interval_s(service.get_settings(AgentSettings))
    return run_in_background("heartbeats", lambda: check_heartbeats(service), interval_seconds)
