"""CPU time and peak memory of the worst invalid body found for each route. Linux only.

    python -m benchmarks.invalid_bodies [--file-mb 8] [--route /v1/batches]

Each route runs in a forked process, after one request to warm it up.
"""

import argparse
import asyncio
import ctypes
import gc
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import httpx
import psutil
from fastapi import FastAPI

from corepair.api.app import create_app, get_api_routes
from corepair.api.dashboard.context import DashboardRequestContext
from corepair.api.limits import JSON_LIMITS
from corepair.control.auth.sessions import open_session
from corepair.control.auth.tokens import issue_token
from corepair.control.billing.report_pool import ReportPool
from corepair.control.service import Service
from corepair.control.settings import Settings

MAX_VALUES, MAX_CONTAINERS = (limit.max_count - 2000 for limit in JSON_LIMITS)
MAX_BYTES = 8 * 2**20 - 1000
VM = {"name": "v", "tenant": "acme", "vcpus": 1, "memory_mb": 1}
PARSER_ROUTES = ("/v1/batches", "/v1/agent/enrolment", "/v1/fleet", "/v1/whatif/modes")
"""One route for each way of parsing JSON. They get every parser case."""
Cases = Iterator[tuple[str, bytes]]


def encode_json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()


def generate_parser_cases() -> Cases:
    yield "8 MB of objects", encode_json([{}] * (MAX_BYTES // 3))
    keys = [{f"{index:040}": [f"{index:06}"] * 8} for index in range(MAX_CONTAINERS // 2)]
    yield (
        "values at the limit",
        encode_json([*keys, "😀" + "a" * (MAX_BYTES - len(encode_json(keys)))]),
    )
    yield "unknown keys", encode_json({f"{index:020}": 1.5 for index in range(MAX_VALUES)})
    yield "one long key", encode_json({"😀" + "a" * MAX_BYTES: 1})
    yield "long integers", b"[" + b",".join([b"1" * 4200] * 1990) + b"]"
    yield "integers at the limit", encode_json([10**499] * 16_000)


def generate_field_cases(schema: dict[str, Any]) -> Cases:
    """Each field of the route's example, replaced by what costs most to reject."""
    example = schema.get("examples", [{}])[0]
    for key, field in schema.get("properties", {}).items():
        field_text = json.dumps(field)
        values: dict[str, object] = {}
        if '"string"' in field_text:
            values["long text"] = "😀" + "a" * MAX_BYTES
        if '"number"' in field_text and '"string"' in field_text:
            values["long number"] = "1" * MAX_BYTES
        if '"array"' in field_text:
            values["wrong items"] = [1] * 100_000
            values["last item wrong"] = [*["a" * 75] * 99_999, 1]
        if '"object"' in field_text:
            values["wrong lists"] = {f"k{index}": [1] * 290 for index in range(1000)}
        for name, value in values.items():
            yield f"{key}: {name}", encode_json({**example, key: value})
    if "vms" in example:
        yield "600 x 900 numbers", encode_json({"vms": [VM | {"group": [1] * 900}] * 600})
        yield "600 x 480 numbers", encode_json({"vms": [VM | {"group": [1] * 480}] * 600})
        yield "last VM wrong", encode_json({"vms": [*[VM | {"traits": ["a"] * 290}] * 999, {}]})
        observed = VM | {"host": "h", "traits": ["a"] * 22}
        yield "last of 10,000 wrong", encode_json({"vms": [*[observed] * 9999, {}]})


def generate_file_cases(path: str, size_bytes: int) -> Cases:
    if "reconciliation" in path:
        yield "first row wrong", b"vm,hours\nx,x\n" + b"web-1,744\n" * (size_bytes // 10)
        return
    vms = [VM | {"name": f"v{index}"} for index in range(size_bytes // 58)]
    fleet = {"vms": [{}, *vms]}
    yaml_text = "vms:\n" + "".join(f"- {json.dumps(vm)}\n" for vm in fleet["vms"])
    if path != "/v1/fleet":
        if path.endswith("/modes"):  # Every question reads its fleet with the same code.
            yield "first VM wrong", encode_json({"fleet": fleet})
            yield "YAML, first VM wrong", encode_json({"fleet": yaml_text})
        return
    yield "first VM wrong", encode_json(fleet)
    yield "YAML, first VM wrong", yaml_text.encode()
    grouped_vm = encode_json(VM | {"group": list(range(900))})
    yield "600 x 900 numbers", b'{"vms":[' + b",".join([grouped_vm] * 600) + b"]}"
    yield "YAML, 600 x 900 numbers", b"vms:\n" + b"- %b\n" % grouped_vm * 600
    yield "deep nesting", b"[" * 50_000
    yield "YAML, deep nesting", b"vms:\n" + b"- " * 500_000
    aliases = (f"k{n}: &k{n} [{f'*k{n - 1},' * 9}]\n" for n in range(1, 30))
    yield "YAML, aliases", ("k0: &k0 [1]\n" + "".join(aliases)).encode()
    yield (
        "duplicate after count",
        encode_json({"vms": [VM | {"count": 1_999_999}, VM | {"name": "v-1"}]}),
    )
    host = {"name": "h", "count": 100_000, "cores": 1, "memory_mb": 1, "boundary": "vm"}
    yield "unknown host after count", encode_json({"hosts": [host], "vms": [VM | {"host": "h-x"}]})


def generate_form_cases(csrf: str) -> Cases:
    yield "1 MB of fields", b"a&" * 500_000
    prefix = f"csrf={csrf}&name=x&boundary=vm&tier=vm&id=1&kind=repair&question=fit&".encode()
    yield "escapes", prefix + b"name=" + b"%41" * 330_000
    for key in (b"id", b"price", b"vcpus"):
        yield f"{key.decode()}: digits", prefix + key + b"=" + b"1" * 1_000_000
    for key in (b"traits", b"hosts"):
        yield f"{key.decode()}: commas", prefix + key + b"=" + b"1," * 500_000


def read_memory_mb(process_ids: list[int], key: str) -> float:
    statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in process_ids)
    return sum(map(int, re.findall(rf"{key}:\s+(\d+)", statuses))) / 1024


def read_cpu_seconds(children: list[psutil.Process]) -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


async def remove_location(response: httpx.Response) -> None:
    """A redirect may repeat a form's value, and httpx raises an error for so long a URL."""
    response.headers.pop("location", None)


async def send_cases(app: FastAPI, request: dict[str, Any], cases: Any, pipe: Connection) -> None:
    results = []
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as client:
        client.event_hooks = {"response": [remove_location]}
        await client.request(**request, content=b"\0")  # Also starts reconciliation's process.
        children = psutil.Process().children()
        process_ids = [os.getpid(), *(child.pid for child in children)]
        for name, body in cases:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            for pid in process_ids:
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM.
            memory_mb, start = read_memory_mb(process_ids, "VmRSS"), read_cpu_seconds(children)
            status = (await client.request(**request, content=body)).status_code
            seconds = read_cpu_seconds(children) - start
            if status >= 500:
                raise RuntimeError(f"{request['url']}: {name}: status {status}")
            if status >= 400 or "VM wrong" in name:  # A what-if fleet is queued, with 202.
                results.append((seconds, read_memory_mb(process_ids, "VmHWM") - memory_mb, name))
    app.state.service.get_singleton(ReportPool).close()
    pipe.send(results)


def measure_route(app: FastAPI, method: str, path: str, headers: Any, cases: list[Any]) -> None:
    context = multiprocessing.get_context("fork")
    request = {"method": method, "url": re.sub(r"{\w+}", "1", path), "headers": headers}
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: asyncio.run(send_cases(app, request, cases, sender)))
    process.start()
    sender.close()
    results = receiver.recv()
    process.join()
    slowest, largest = max(results), max(results, key=lambda result: result[1])
    print(
        f"| `{method} {path}` | {slowest[0]:.2f} | {slowest[2]} "
        f"| {largest[1]:.0f} | {largest[2]} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file-mb", type=float, default=8)
    parser.add_argument("--route", default="", help="a regular expression for the paths")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        service = Service.open(Settings(database=f"sqlite:///{directory}/corepair.db"))
        with service.database.write() as connection:
            admin_token = issue_token(connection, "benchmark", "admin", "admin")[1]
            agent_token = issue_token(connection, "benchmark", "agent", "agent", host="h")[1]
        session = open_session(service, admin_token)
        service.database.close()
        app, parser_cases = create_app(service), list(generate_parser_cases())
        document = app.openapi()
        gc.freeze()  # Otherwise a collection in a forked process copies the parent's heap.
        print("| Route | CPU s | Slowest body | Peak MB | Largest body |\n" + "| --- " * 5 + "|")
        for route in get_api_routes():
            (method,) = route.methods or ()
            body = document["paths"].get(route.path, {}).get(method.lower(), {}).get("requestBody")
            if body is None or not re.search(arguments.route, route.path):
                continue
            cases = []
            if route.path in PARSER_ROUTES:
                cases += parser_cases
            else:
                cases += [case for case in parser_cases if case[0] == "unknown keys"]
            for name in re.findall(r"schemas/(\w+)", json.dumps(body)):
                cases += generate_field_cases(document["components"]["schemas"][name])
            if re.search("fleet$|whatif|reconciliation", route.path):
                cases += generate_file_cases(route.path, int(arguments.file_mb * 2**20))
            token = agent_token if route.roles == ("agent",) else admin_token
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            measure_route(app, method, route.path, headers, cases)
        csrf = DashboardRequestContext(None, service, None, session, None).csrf_token  # type: ignore[arg-type]
        for page in app.routes:
            path = getattr(page, "path", "")
            if path.endswith("sign-out"):
                continue
            if getattr(page, "method", "") == "POST" and re.search(arguments.route, path):
                headers = {"Cookie": f"corepair_session={session}"}
                measure_route(app, "POST", path, headers, list(generate_form_cases(csrf)))


if __name__ == "__main__":
    main()
