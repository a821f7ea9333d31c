"""Requests and prints the plans that the service stores."""

from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

from corepair.cli.client import OperatorClient
from corepair.cli.plan_output import print_plan
from corepair.cli.records import Record, print_records
from corepair.placement.plan import Move, deserialize_plan

if TYPE_CHECKING:
    from corepair.solver.planners.request import RebalanceRequest

MOVE_COLUMNS = "position wave vm source target kind state detail"


def propose_plan(client: OperatorClient, request: "RebalanceRequest") -> Any:
    """Plan on the live fleet and store the proposal. The service determines the excluded hosts."""
    body = asdict(request) | {"closed_hosts": sorted(request.closed_hosts)}
    for service_key in ("frozen_hosts", "unobserved_hosts", "forbidden"):
        del body[service_key]
    result = client.wait_for_job(client.post("/v1/plans", body))
    return _strip_move_states(client.get(f"/v1/plans/{result['plan']}"))


def format_plan_status(plan: Record) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in plan["progress"].items() if count)
    detail = f" ({plan['detail']})" if plan["detail"] else ""
    return (
        f"Plan {plan['id']} ({plan['goal']}) is {plan['state']}{detail}. Moves: {counts or 'none'}."
    )


def print_stored_plan(plan: Record) -> None:
    """Print a proposal as `corepair rebalance` does, and any other plan with its moves' states."""
    if plan["state"] == "proposed" or not plan["moves"]:
        print_plan(deserialize_plan(_strip_move_states(plan)))
    else:
        print_records((move for wave in plan["waves"] for move in wave), MOVE_COLUMNS)
    print(format_plan_status(plan))
    if plan["state"] == "proposed":
        print(f"Nothing moves until `corepair plans approve {plan['id']}`.")


def _strip_move_states(plan: Record) -> Record:
    """Keep only the keys of each move that are fields of `Move`."""
    keys = [field.name for field in fields(Move)]
    waves = [[{key: move[key] for key in keys} for move in wave] for wave in plan["waves"]]
    return {**plan, "waves": waves}
