"""Stores literal plans, or requests them from the API, for tests of plan execution."""

from corepair.placement.plan import FleetSummary, Move, Plan


def store_plan(service, *waves, goal="pair", origin="request", hosts=()):
    """Each wave is a list of (vm, source, target), with "evacuate" after them for a restart."""
    from corepair.control.plans.proposals import store_proposal

    waves = tuple(tuple(Move(*move[:3], "a test", *move[3:]) for move in wave) for wave in waves)
    summary = FleetSummary(0, 0, 0, 0)
    plan = Plan(goal, waves, summary, summary, "optimal", 0)
    with service.store.open_view() as live:
        ids = {move.vm: live.vms_by_key[move.vm].id for move in plan.moves}
    with service.database.write() as connection:
        return store_proposal(connection, plan, ids, {"hosts": list(hosts)}, origin, "test")


def run_requested_job(api, service, path, **body):
    """The job that a request starts, once it has run in this process."""
    from support.job_fixtures import run_queued_jobs

    response = api.post(path, json=body)
    assert response.status_code == 202, response.text
    run_queued_jobs(service)
    return api.get(f"/v1/jobs/{response.json()['id']}").json()


def propose_plan(api, service, **body):
    job = run_requested_job(api, service, "/v1/plans", **body)
    assert job["state"] == "succeeded", job
    return api.get(f"/v1/plans/{job['result']['plan']}").json()


def complete_plan(api, plan_id):
    """Approve a plan and report every move as done. Returns the plan as it ends."""
    path = f"/v1/plans/{plan_id}"
    api.post(path + "/approve", json={"executor": "manual"}).raise_for_status()
    while moves := api.post(path + "/moves").json()["moves"]:
        for move in moves:
            api.put(f"{path}/moves/{move['position']}", json={"state": "done"}).raise_for_status()
    return api.get(path).json()
