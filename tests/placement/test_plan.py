import json

import pytest

from corepair.placement.errors import InputError
from corepair.placement.plan import FleetSummary, Move, Plan, deserialize_plan, serialize_plan
from support.fleets import make_fleet, make_host, make_vm

PLAN = Plan(
    "consolidate",
    ((Move("v", "a", "c", "waits"),), (Move("v", "c", "b", "empties a"),)),
    FleetSummary(5, 2, 0, 0.5),
    FleetSummary(4, 2, 0, 0.75),
    "feasible",
    bound=3,
    blocked={"w": "it is not movable"},
    emptied=("a",),
    spares=("c",),
    notes=("a note",),
)


def test_plan_round_trips_through_json():
    document = json.loads(json.dumps(serialize_plan(PLAN)))
    assert deserialize_plan(document) == PLAN
    assert (document["value"], document["gap"], document["moves"]) == (4, 0.25, 2)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({**serialize_plan(PLAN), "version": 2}, "version 2"),
        ({**serialize_plan(PLAN), "waves": [[{"vm": "v"}]]}, "malformed"),
        ({"version": 1}, "lacks the key 'goal'"),
    ],
)
def test_deserialize_plan_rejects_invalid_document(document, message):
    with pytest.raises(InputError, match=message):
        deserialize_plan(document)


def test_apply_to_fleet_completes_only_planned_moves():
    fleet = make_fleet(
        *map(make_host, "abc"), make_vm(host="a"), make_vm("w", host="b", migrating_to="c")
    )
    after = PLAN.apply_to_fleet(fleet)
    assert (after.vms["v"].host, after.vms["w"]) == ("b", fleet.vms["w"])


def test_apply_to_fleet_ignores_deleted_vm():
    fleet = make_fleet(make_host("a"), make_vm("w", host="a"))
    assert PLAN.apply_to_fleet(fleet) == fleet
