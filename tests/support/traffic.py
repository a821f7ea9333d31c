"""Clients that continuously place and delete VMs, and record what the service acknowledged."""

import itertools
import threading

import httpx

from corepair.formats.fleet_file import parse_fleet
from corepair.placement.checker import check_fleet
from support.api_requests import assert_ledger_matches_fleet, build_vm_entry
from support.servers import wait_until


class Traffic:
    """A context manager. A client whose answer is lost sends the same request again."""

    def __init__(self, servers, clients=6):
        self.placed, self.deleted, self.surprises = {}, set(), []
        self._servers, self._stop = servers, threading.Event()
        self._threads = [
            threading.Thread(target=self._run_client, args=(n,)) for n in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more(self, placements=30):
        expected_count = len(self.placed) + placements
        wait_until(lambda: len(self.placed) >= expected_count, "more placements")

    def _run_client(self, number):
        turns = itertools.count(number)
        with httpx.Client(
            headers=self._servers[0].client.headers, timeout=60, trust_env=False
        ) as client:

            def send_request(method, path, body=None):
                while not self._stop.is_set():
                    url = self._servers[next(turns) % len(self._servers)].url + path
                    try:
                        if (response := client.request(method, url, json=body)).status_code != 503:
                            return response
                    except httpx.TransportError:
                        pass
                    self._stop.wait(0.05)
                return None

            for count in itertools.count():
                name = f"c{number}-{count}"
                response = send_request(
                    "POST", "/v1/vms", build_vm_entry(name, count % 3 + 1, f"t{count % 4}", 256)
                )
                if response is None:
                    return
                if not response.is_success:
                    self.surprises.append(response.text)
                    continue
                self.placed[name] = response.json()["host"]
                if count % 3 == 0:
                    del self.placed[name]
                    if (response := send_request("DELETE", f"/v1/vms/{name}")) is not None:
                        self.deleted.add(name)

    def assert_nothing_was_lost(self, service):
        """No host is overbooked, what was acknowledged holds, and the ledger and replicas agree."""
        assert self.surprises == []
        fleet = service.store.read_fleet()
        assert check_fleet(fleet) == []
        assert {name: fleet.vms[name].host for name in self.placed} == self.placed
        assert not self.deleted & fleet.vms.keys()
        assert_ledger_matches_fleet(service)
        for server in self._servers:
            assert parse_fleet(server.client.get("/v1/fleet").content, "export") == fleet
