"""Simulates many agents in one process, with a real agent's connections and request rate."""

import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from corepair.agents.node.policy import parse_policy
from corepair.agents.node.service_connection import POLICY_WAIT_S
from corepair.agents.protocol import HostPolicy, Sample, SampleBatch, SampleDelivery
from support.agent_reports import build_report


class Connection:
    """A minimal HTTP/1.1 client, because it shares the CPUs with the service."""

    def __init__(self, port: int, token: str, statuses: Counter[int]) -> None:
        self._port, self._token, self._statuses = port, token, statuses
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send_request(self, method: str, path: str, body: object = None) -> Any:
        self._streams = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        reader, writer = self._streams
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: benchmark\r\nContent-Length: {len(data)}\r\n"
        head += f"Content-Type: application/json\r\nAuthorization: Bearer {self._token}\r\n\r\n"
        writer.write(head.encode() + data)
        response_head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        self._statuses[int(response_head.split()[1])] += 1
        length = int(response_head.partition("content-length:")[2].partition("\r")[0] or 0)
        return json.loads(await reader.readexactly(length)) if length else None


class SimulatedAgent:
    def __init__(self, port: int, token: str, cores: int, statuses: Counter[int]) -> None:
        self._polls, self._posts = (Connection(port, token, statuses) for _ in range(2))
        self._cores, self._changed = cores, asyncio.Event()
        self.policy: HostPolicy | None = None
        self.report_ms: list[float] = []

    async def run_loops(self, delay_s: float, rng: random.Random) -> None:
        await asyncio.sleep(delay_s)
        await asyncio.gather(self._poll_policy(), self._post_reports(rng))

    async def _poll_policy(self) -> None:
        while True:
            held = self.policy
            query = (
                {"lineage": held.lineage, "serial": held.serial, "tag": held.tag} if held else {}
            )
            path = "/v1/agent/policy?" + urlencode({**query, "wait_s": POLICY_WAIT_S})
            if document := await self._polls.send_request("GET", path):
                self.policy = parse_policy(document)
                self._changed.set()

    async def _post_reports(self, rng: random.Random) -> None:
        await self._changed.wait()
        interval_s, stream, sequence = self.policy.sample_interval_s, rng.randbytes(8).hex(), 0
        sampled_at = time.time() - rng.uniform(0, interval_s)
        while True:
            self._changed.clear()
            body = asdict(build_report(self.policy, cores=self._cores))
            started = time.perf_counter()
            await self._posts.send_request("POST", "/v1/agent/report", body)
            self.report_ms.append((time.perf_counter() - started) * 1000)
            if (now := time.time()) - sampled_at >= interval_s:
                samples = tuple(
                    Sample(
                        vm.name, sampled_at, now, "enforced", vm.boundary, vm.paired, 10**9, 9, 9
                    )
                    for vm in self.policy.vms
                )
                sampled_at, sequence = now, sequence + 1
                delivery = SampleDelivery(now, (SampleBatch(stream, sequence, samples),))
                await self._posts.send_request("POST", "/v1/agent/samples", asdict(delivery))
            try:
                await asyncio.wait_for(self._changed.wait(), self.policy.report_interval_s)
            except TimeoutError:
                continue
