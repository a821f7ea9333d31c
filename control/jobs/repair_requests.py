"""Queues a repair plan when a stronger boundary requires VMs to migrate."""

from corepair.control.jobs.queue import enqueue_once
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.impact import BoundaryImpact
from corepair.solver.planners.request import RebalanceRequest


def request_repair_if_needed(transaction: FleetTransaction, *impacts: BoundaryImpact) -> int | None:
    """Returns the id of the planning job, which commits together with `transaction`."""
    if not any(impact.must_move for impact in impacts):
        return None
    parameters = {"request": RebalanceRequest("repair", n_plus_one=True), "origin": "tier"}
    return enqueue_once(transaction.connection, "plan", parameters, transaction.actor)
