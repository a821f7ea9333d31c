from threading import Timer

from corepair.control.plans import pack_job
from corepair.control.state.records import replace
from support.api_requests import (
    build_host_entry,
    build_vm_entry,
    get_cores_used,
    get_status_and_code,
    place_vm,
    post_fleet,
)
from support.job_fixtures import run_queued_jobs
from support.stored_plans import run_requested_job


def submit_packing(client):
    return f"/v1/jobs/{client.post('/v1/packings', json={}).json()['id']}"


def test_jobs_are_listed_newest_first_by_state_and_without_results(api, service):
    submit_packing(api)
    run_queued_jobs(service)
    submit_packing(api), submit_packing(api)
    page = api.get("/v1/jobs", params={"state": "queued", "limit": 1}).json()
    assert ([job["id"] for job in page["items"]], page["next"]) == ([3], "3")
    (job,) = api.get("/v1/jobs", params={"state": "succeeded", "kind": "pack"}).json()["items"]
    assert job["result"] is None and api.get("/v1/jobs/1").json()["result"]["placements"] == {}


def test_read_job_with_wait_returns_on_completion(api, service):
    path = submit_packing(api)
    assert api.get(path, params={"wait": 0.1}).json()["state"] == "queued"
    (timer := Timer(0.2, run_queued_jobs, [service])).start()
    assert api.get(path, params={"wait": 30}).json()["state"] == "succeeded"
    timer.join()
    assert get_status_and_code(api.post(path + "/cancel")) == (409, "job_finished")


def test_only_its_owner_or_an_admin_cancels_a_job(api, client_as):
    owner, other = client_as("scheduler"), client_as("scheduler")
    path = submit_packing(owner)
    assert get_status_and_code(other.post(path + "/cancel")) == (403, "forbidden")
    assert [client.post(path + "/cancel").json()["state"] for client in (owner, api)] == [
        "cancelled"
    ] * 2


def test_packing_commits_only_with_apply_and_skips_silent_hosts(api, service):
    vms = [build_vm_entry(name, boundary="tenant") for name in "ab"]
    post_fleet(api, hosts=[build_host_entry("h1"), build_host_entry("h2", cores=1)], vms=vms)
    with service.store.open_transaction("test") as change:
        change.put_host(replace(change.cache.hosts["h1"], agent="silent"))
    assert run_requested_job(api, service, "/v1/packings")["result"]["placements"] == {
        "a": "h2",
        "b": "h2",
    }
    assert get_cores_used(api) == {"h1": 0, "h2": 0}
    run_requested_job(api, service, "/v1/packings", apply=True)
    assert get_cores_used(api) == {"h1": 0, "h2": 1}


def test_packing_does_not_overbook_host_filled_during_solve(api, service, monkeypatch):
    def solve_with_concurrent_placement(*arguments):
        packing = solve(*arguments)
        place_vm(api, "concurrent")
        return packing

    solve = pack_job.pack_fleet
    monkeypatch.setattr(pack_job, "pack_fleet", solve_with_concurrent_placement)
    post_fleet(
        api, hosts=[build_host_entry("h1", cores=2)], vms=[build_vm_entry("a"), build_vm_entry("b")]
    )
    result = run_requested_job(api, service, "/v1/packings", apply=True)["result"]
    (reason,) = result["unplaced"].values()
    assert len(result["placements"]) == 1 and "the fleet changed meanwhile" in reason
    assert get_cores_used(api) == {"h1": 2}
