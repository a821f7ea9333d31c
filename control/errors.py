"""The service's error codes. Clients branch on them, so none is ever renamed or reused."""

from collections.abc import Mapping
from typing import Any

ERROR_CODES: Mapping[str, tuple[int, str]] = {
    # Any request
    "malformed_request": (400, "The request cannot be read"),
    "unauthenticated": (401, "A valid token is needed"),
    "forbidden": (403, "This role may not do that"),
    "not_found": (404, "There is no such thing"),
    "method_not_allowed": (405, "The route does not take this method"),
    "conflict": (409, "The request contradicts the present state"),
    "stale_etag": (412, "It changed since it was read"),
    "too_large": (413, "The request is too large"),
    "invalid_request": (422, "The request is not valid"),
    "rate_limited": (429, "Too many requests"),
    "internal_error": (500, "The service failed"),
    "database_unavailable": (503, "The database is unavailable"),
    "busy": (503, "The service is busy"),
    "keystone_unavailable": (503, "Keystone is unavailable"),
    # Hosts, tiers and VMs
    "no_host_fits": (409, "No host fits"),
    "over_quota": (409, "The tenant is over its quota"),
    "name_taken": (409, "The name is in use"),
    "ambiguous_name": (409, "Several VMs have this name"),
    "unknown_reference": (422, "The request names something that does not exist"),
    "boundary_too_weak": (409, "The boundary is weaker than the tenant's tier"),
    "boundary_not_offered": (409, "The tenant's tier does not offer this boundary"),
    "tier_retired": (409, "The tier is retired"),
    "would_lower_boundary": (409, "Lowering a boundary must be asked for"),
    "wrong_state": (409, "The VM is not in a state that allows this"),
    "not_movable": (409, "The VM is not movable"),
    "in_use": (409, "It is still in use"),
    "awaiting_sync": (409, "Placements are paused"),
    # Jobs and plans
    "job_finished": (409, "The job has already finished"),
    "wrong_plan_state": (409, "The plan is not in a state that allows this"),
    "wrong_move_state": (409, "The move is not in a state that allows this"),
    "plan_stale": (409, "No move of the plan is possible any more"),
    "plan_costs_n_plus_one": (409, "The plan leaves no room for the loss of a host"),
    "plan_restarts_vms": (409, "The plan restarts VMs"),
    "plan_running": (409, "Another plan is running"),
    "broker_unavailable": (503, "The broker is unavailable"),
    # Agents
    "already_enrolled": (409, "The host already has an agent"),
    "adoption_refused": (409, "Isolation would harm the host's VMs"),
    # OpenStack
    "no_cloud": (409, "No OpenStack cloud is configured"),
    # Billing
    "period_not_over": (409, "The period has not ended"),
    "period_overlaps": (409, "The period overlaps a closed one"),
    # Planning
    "no_report": (422, "The question could not be answered"),
}


class Problem(Exception):
    """An error with a code of `ERROR_CODES`. The API sends it as RFC 9457 problem details.

    `detail` and `members` reach the caller, who may be a tenant.
    """

    def __init__(self, code: str, detail: str, **members: Any) -> None:
        super().__init__(code, detail)
        self.status, self.title = ERROR_CODES[code]
        self.code, self.detail, self.members = code, detail, members

    def __str__(self) -> str:
        return self.detail


def build_not_found_error(kind: str, name: str) -> Problem:
    return Problem("not_found", f'there is no {kind} "{name}"')
