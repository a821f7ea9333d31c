"""The plugin inside Nova's own scheduling loop, on a threaded and on an eventlet release."""

import json
import os
import socket
import subprocess

import pytest

from corepair.control.backup import RESTORE_PAUSE_REASON
from support.api_requests import build_host_entry, post_fleet
from support.cloud import format_plugin_settings, get_nova_python
from support.prerequisites import REPOSITORY
from support.servers import Server

pytestmark = pytest.mark.openstack

HOST_COUNT = 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    server = Server(
        f"sqlite:///{directory}/db", directory, COREPAIR_EMBEDDED_SCHEDULER="false"
    ).start()
    hosts = [build_host_entry(f"h{index}") for index in range(HOST_COUNT - 2)]
    pinned = build_host_entry("h4", 6, dedicated_cores=5)
    post_fleet(server.client, hosts=[*hosts, pinned, build_host_entry("h5", boundary="host")])
    yield server
    server.stop()


@pytest.fixture(scope="module", params=["COREPAIR_NOVA_PYTHON", "COREPAIR_EVENTLET_NOVA_PYTHON"])
def nova(request, tmp_path_factory):
    driver = REPOSITORY / "tests/support/nova_scheduler_driver.py"
    with subprocess.Popen(
        [get_nova_python(request.param), "-P", driver],
        cwd=tmp_path_factory.mktemp("nova"),
        env=os.environ | {"PYTHONPATH": str(REPOSITORY / "src")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def schedule(nova, server, tmp_path):
    """The first call of a test starts a new scheduler, as does any with `settings`."""
    started = []

    def send_request(weigher=True, settings=None, **request):
        if settings is not None or not started:
            defaults = {"url": server.url, "token": server.token, "timeout_seconds": 60}
            options = defaults | {"cache_refresh_seconds": 3600} | (settings or {})
            started.append(path := tmp_path / "nova.conf")
            path.write_text(
                f"[DEFAULT]\nstate_path = {tmp_path}\n{format_plugin_settings(weigher)}[corepair]\n"
                + "".join(f"{key} = {value}\n" for key, value in options.items())
            )
            request["config"] = str(path)
        print(json.dumps({"hosts": HOST_COUNT} | request), file=nova.stdin, flush=True)
        response = json.loads(nova.stdout.readline())
        send_request.log = response["log"]
        return response["selected"]

    yield send_request
    for vm in server.client.get("/v1/vms").json()["items"]:
        server.client.delete(f"/v1/vms/{vm['name']}")


def get_held_hosts(server):
    return {vm["name"]: vm["host"] for vm in server.client.get("/v1/vms").json()["items"]}


def get_first_hosts(selected):
    return {name: hosts[0] for name, hosts in selected.items()}


def test_weigher_keeps_the_held_host_first_and_the_alternates_serve(schedule, server):
    selected = schedule(vcpus=3)
    ((first, *alternates),) = selected.values()
    assert get_first_hosts(selected) == get_held_hosts(server)
    assert len({first, *alternates}) == 3
    assert not {"h4", "h5"} & {first, *alternates}


def test_without_weigher_only_held_host_is_selected(schedule, server):
    assert schedule(weigher=False) == {
        name: [host] for name, host in get_held_hosts(server).items()
    }


@pytest.mark.parametrize("weigher", [True, False])
@pytest.mark.parametrize("policy", ["anti-affinity", "soft-anti-affinity"])
def test_multi_create_selects_each_held_host(schedule, server, weigher, policy):
    selected = schedule(weigher, servers=5, policy=policy)
    assert get_first_hosts(selected) == get_held_hosts(server)
    assert sorted(get_held_hosts(server).values()) == ["h0", "h1", "h2", "h3", "h4"]


def test_soft_affinity_colocates_and_avoids_failing_hosts(schedule):
    failing = ["h0", "h1", "h2", "h4"]
    assert set(
        get_first_hosts(schedule(servers=3, policy="soft-affinity", failing=failing)).values()
    ) == {"h3"}
    assert schedule(vcpus=8, failing=failing), "such a host is still better than none"


def test_dedicated_cpus_and_their_emulator_thread_take_dedicated_cores(schedule):
    specs = {"hw:cpu_policy": "dedicated", "hw:emulator_threads_policy": "isolate"}
    assert list(schedule(vcpus=8, specs=specs).values()) == [["h4"]]
    assert schedule(specs={"hw:cpu_policy": "dedicated"}) == {}
    assert "1 lacks dedicated cores" in schedule.log


def test_forked_worker_schedules(schedule, server):
    selected = schedule() | schedule(fork=True) | schedule()
    assert (len(selected), get_first_hosts(selected)) == (3, get_held_hosts(server))


def test_service_timeout_falls_back_to_persisted_cache(schedule):
    assert schedule(vcpus=99) == {}
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        hanging = {
            "url": f"http://127.0.0.1:{silent_socket.getsockname()[1]}",
            "timeout_seconds": 0.1,
        }
        selected = schedule(settings=hanging, servers=3, vcpus=3)
        assert len(selected) == 3
        assert {host for hosts in selected.values() for host in hosts} <= {"h0", "h1", "h2", "h3"}
        assert "timed out" in schedule.log
        assert schedule(settings=hanging | {"cache_max_age_seconds": 0}) == {}
        assert "past cache_max_age_seconds" in schedule.log
        assert "Traceback" not in schedule.log


def test_restore_or_rejected_token_falls_back_to_cache(schedule, server):
    assert schedule(vcpus=99) == {}
    server.client.put("/v1/fleet/pause", json={"reason": RESTORE_PAUSE_REASON}).raise_for_status()
    selected = schedule()
    server.client.delete("/v1/fleet/pause").raise_for_status()
    assert RESTORE_PAUSE_REASON in schedule.log
    selected |= schedule(settings={"token": "revoked"})
    assert "the token is unknown" in schedule.log
    assert (len(selected), get_held_hosts(server)) == (2, {})
