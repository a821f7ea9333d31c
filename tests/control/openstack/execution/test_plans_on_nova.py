"""Plan execution on real Nova."""

import uuid

import pytest

from corepair.control.openstack.execution.executor import execute_plans
from corepair.control.openstack.nova.client import CloudClient
from support.cloud_lab import wait_for_nova

pytestmark = pytest.mark.openstack


def boot_on(lab, *hosts, **metadata):
    flavor = lab.create_flavor()
    names = [lab.create_server(flavor, host=host, metadata=metadata) for host in hosts]
    assert [lab.wait_for_stable_status(name) for name in names] == ["ACTIVE"] * len(names)
    lab.run_sync()
    return names


def create_approved_plan(lab, goal, **options):
    plan = lab.propose_plan(goal, **options)
    lab.review_plan(plan, "approve")
    return plan


@pytest.fixture
def gate(lab):
    """Migrations of servers that name it wait until it exists."""
    path = lab.site.directory / f"gate-{uuid.uuid4()}"
    yield path
    path.touch()


def test_consolidation_completes_within_limits(lab):
    lab.adopt_hosts()
    names = boot_on(lab, "cmp1", "cmp2", "cmp3")
    plan = create_approved_plan(lab, "consolidate")

    def has_ended(progress):
        assert progress["progress"]["running"] <= 1, "every move has the same target"
        return progress["state"] != "running"

    assert lab.execute_plan(plan, has_ended)["state"] == "done"
    assert len({lab.get_server_host(name) for name in names}) == 1
    lab.assert_matches_nova()
    assert list(lab.get_cores_used().values()) == [3]


def test_drain_disables_the_host_first_and_can_be_paused_and_cancelled(lab, gate):
    lab.adopt_hosts()
    names = boot_on(lab, "cmp1", "cmp1", "cmp1", migrate_after=gate.name)
    plan = create_approved_plan(lab, "drain", hosts=["cmp1"])
    (first,) = [
        move
        for move in lab.execute_plan(plan, lambda progress: progress["progress"]["running"])["all"]
        if move["state"] == "running"
    ]
    assert (
        lab.get_compute_service("cmp1")["disabled_reason"]
        == f"drained by corepair plan {plan['id']}"
    )
    lab.run_sync(full=True)
    assert lab.get_vm(first["vm"]).hosts == ("cmp1", first["target"])
    lab.review_plan(plan, "pause")
    gate.touch()
    lab.execute_plan(plan)
    execute_plans(lab.service)
    assert [lab.get_server_host(name) for name in names].count("cmp1") == 2
    lab.review_plan(plan, "resume")
    execute_plans(lab.service)
    lab.review_plan(plan, "cancel")
    assert lab.execute_plan(plan)["progress"]["done"] == 2
    lab.assert_matches_nova()

    assert lab.execute_plan(create_approved_plan(lab, "drain", hosts=["cmp1"]))["state"] == "done"
    lab.assert_matches_nova()
    assert "cmp1" not in lab.get_cores_used()


def test_failed_migration_leaves_the_other_moves_to_finish(lab):
    lab.adopt_hosts()
    (failing,) = boot_on(lab, "cmp1", fail_migration="yes")
    (healthy,) = boot_on(lab, "cmp1")
    final_plan = lab.execute_plan(create_approved_plan(lab, "drain", hosts=["cmp1"]))
    assert final_plan["state"] == "failed"
    assert {move["vm"]: move["state"] for move in final_plan["all"]} == {
        failing: "failed",
        healthy: "done",
    }
    assert lab.get_vm(failing).hosts == ("cmp1",)
    lab.assert_matches_nova()


def test_next_plan_excludes_target_that_nova_refused(lab):
    lab.adopt_hosts("cmp1", "cmp2", "cmp3")
    boot_on(lab, "cmp2")
    (restricted,) = boot_on(lab, "cmp1", incompatible_hosts="cmp2")
    (move,) = lab.execute_plan(create_approved_plan(lab, "drain", hosts=["cmp1"]))["all"]
    assert (move["target"], move["state"]) == ("cmp2", "failed")
    assert move["detail"].startswith("Nova refused cmp2")
    assert lab.execute_plan(create_approved_plan(lab, "drain", hosts=["cmp1"]))["state"] == "done"
    assert lab.get_server_host(restricted) == "cmp3"
    lab.assert_matches_nova()


def test_evacuation_excludes_target_that_nova_refused(lab):
    lab.adopt_hosts()
    (name,) = boot_on(lab, "cmp1")
    lab.force_down("cmp1")
    lab.run_sync()
    plan = lab.propose_plan("repair")
    lab.review_plan(plan, "approve", allow_restarts=True)
    disabled_service = lab.get_compute_service(plan["all"][0]["target"])
    lab.call_nova("PUT", f"/os-services/{disabled_service['id']}", {"status": "disabled"})
    (move,) = lab.execute_plan(plan)["all"]
    assert move["detail"].startswith(f"Nova refused {disabled_service['host']}")
    lab.call_nova("PUT", f"/os-services/{disabled_service['id']}", {"status": "enabled"})
    lab.run_sync()
    plan = lab.propose_plan("repair")
    assert plan["all"][0]["target"] != disabled_service["host"]
    lab.review_plan(plan, "approve", allow_restarts=True)
    (move,) = lab.execute_plan(plan)["all"]
    assert (move["state"], lab.get_server_host(name)) == ("done", move["target"])
    assert lab.get_server(name)["status"] == "ACTIVE"
    lab.assert_matches_nova()


class Crash(BaseException):
    pass


@pytest.mark.parametrize("request_arrived", [False, True])
def test_crash_around_the_request_neither_loses_nor_repeats_the_move(
    lab, monkeypatch, request_arrived
):
    lab.adopt_hosts()
    (name,) = boot_on(lab, "cmp1")
    plan, send = create_approved_plan(lab, "drain", hosts=["cmp1"]), CloudClient.send_request

    def crash_on_action(cloud, method, *arguments, **options):
        if method != "POST" or request_arrived:
            response = send(cloud, method, *arguments, **options)
        if method == "POST":
            raise Crash
        return response

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(CloudClient, "send_request", crash_on_action)
        execute_plans(lab.service)
    assert lab.execute_plan(plan)["state"] == "done"
    assert len(lab.list_migrations(name)) == 1
    lab.assert_matches_nova()


def test_service_killed_mid_plan_resumes_without_repeating_a_move(lab, serve, gate):
    lab.adopt_hosts()
    names = boot_on(lab, "cmp1", "cmp1", migrate_after=gate.name)
    plan = create_approved_plan(lab, "drain", hosts=["cmp1"])
    settings = {"COREPAIR_OPENSTACK_CLOUD": "lab", "COREPAIR_OPENSTACK_POLL_SECONDS": "0.5"}
    server = serve(lab.database_url, COREPAIR_SCHEDULER_LEASE_SECONDS="3", **settings)
    wait_for_nova(
        lambda: any(m["status"] == "running" for n in names for m in lab.list_migrations(n))
    )
    server.kill()
    gate.touch()
    assert sorted(move["state"] for move in lab.read_plan(plan["id"])["all"]) == [
        "running",
        "waiting",
    ]
    server.start()
    wait_for_nova(lambda: lab.read_plan(plan["id"])["state"] != "running", "the plan")
    server.stop()
    assert lab.read_plan(plan["id"])["state"] == "done"
    assert [len(lab.list_migrations(name)) for name in names] == [1, 1]
    lab.assert_matches_nova()
