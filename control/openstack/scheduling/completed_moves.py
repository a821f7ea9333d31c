"""Detects a move that completed after the last sync, when the server is scheduled again.

Otherwise the new hold would replace the one on the host where the server now runs.
"""

from corepair.agents.nova.protocol import SchedulingRequest
from corepair.control.errors import Problem
from corepair.control.openstack.connection import get_cloud_client, get_nova_name
from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.records import Server
from corepair.control.scheduling.migrations import finish_move
from corepair.control.service import Service
from corepair.control.state.transaction import FleetTransaction
from corepair.placement.errors import InputError

LOOKUP_TIMEOUT_SECONDS = 0.75
"""The filter's request is blocked during the lookup."""


def read_moving_server(service: Service, request: SchedulingRequest) -> Server | None:
    """Nova's record of the server if a move is held for it, and Nova responds."""
    with service.store.open_view() as cache:
        record = cache.vms.get(request.server)
        if record is None or record.move is None:
            return None
        is_planned = record.move.expires_at is None
        if is_planned and request.hosts == [get_nova_name(cache.hosts[record.move.host])]:
            return None
    try:
        return queries.read_server(get_cloud_client(service), request.server)
    except (InputError, Problem):
        return None


def finish_completed_move(
    transaction: FleetTransaction, request: SchedulingRequest, server: Server | None
) -> None:
    """`server` is the result of `read_moving_server`."""
    record = transaction.cache.vms.get(request.server)
    if not request.exists or record is None or record.host is None or record.move is None:
        return
    spec, hosts = record.move.spec, transaction.cache.hosts
    source, target = get_nova_name(hosts[record.host]), get_nova_name(hosts[record.move.host])
    if server is not None and server.flavor is not None:
        size = server.flavor.vcpus, server.flavor.ram
        is_complete = server.host == target and size == (spec.vcpus, spec.memory_mb)
    else:
        # Nova leaves a migrating server's own host out of the candidates.
        is_complete = source in request.hosts and target not in request.hosts
    if is_complete:
        finish_move(transaction, record)
