"""Times one call of each kind, and knows which commands and routes have had none."""

import re
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
import httpx

from benchmarks.harness import Run, run_corepair
from corepair.api.app import get_api_routes
from corepair.api.dashboard.urls import PAGES
from corepair.cli.command_table import COMMANDS, load_command

TIMED_ELSEWHERE = {
    "agent": "its time depends on one host's VMs, and not on the fleet",
    "worker": "it runs until it is stopped",
    "demo": "it brings its own fleet",
}


class Stopwatch:
    """`seconds` holds a table for each of Command, Route and Page."""

    def __init__(self) -> None:
        self.seconds: dict[str, dict[str, float]] = {"Command": {}, "Route": {}, "Page": {}}

    def record_time(self, kind: str, line: str, seconds: float) -> None:
        self.seconds[kind][line] = seconds
        print(f"{seconds:8.3f} s  {line}", file=sys.stderr)

    def time_command(self, line: str, **values: object) -> Run:
        arguments = shlex.split(line.format(**values))
        done = run_corepair(*arguments)
        self.record_time("Command", line.removesuffix(" --json"), done.seconds)
        return done

    def time_route(
        self, client: httpx.Client, line: str, body: Any = None, /, **values: object
    ) -> httpx.Response:
        """A route that starts a job is timed until the job has ended."""
        method, path = line.format(**values).split()[:2]
        sent = {"content": body} if isinstance(body, bytes) else {"json": body}
        started = time.perf_counter()
        response = _wait_for_job(client, client.request(method, path, **sent))
        self.record_time("Route", line, time.perf_counter() - started)
        return response

    def time_page(
        self, browser: httpx.Client, line: str, form: Any = None, /, **values: object
    ) -> httpx.Response:
        """Times until the final page after redirects, which may be a progress page."""
        method, path = line.format(**values).split()
        if method == "POST":
            token = re.search(r'name="csrf" value="(\w+)"', browser.get("/ui/sign-in").text)
            form = {"csrf": token[1], **(form or {})}
        started = time.perf_counter()
        response = _require_success(browser.request(method, path, data=form, follow_redirects=True))
        self.record_time("Page", line, time.perf_counter() - started)
        return response

    def list_untimed(self) -> list[str]:
        lines = [line.partition("?")[0] + " " for table in self.seconds.values() for line in table]
        pages = [f"{page.method} {page.path}" for page in PAGES]
        routes = [
            f"{method} {route.path_format}"
            for route in get_api_routes()
            for method in route.methods
        ]
        commands = [
            arguments
            for name in COMMANDS.keys() - TIMED_ELSEWHERE
            for arguments in _list_leaf_commands(load_command(name), (name,))
        ]
        return [
            expected
            for expected in (*commands, *routes, *pages)
            if not any(line.startswith(expected + " ") for line in lines)
        ]


def _list_leaf_commands(command: click.Command, path: tuple[str, ...]) -> Iterator[str]:
    if not isinstance(command, click.Group):
        yield " ".join(path)
        return
    for name, subcommand in command.commands.items():
        yield from _list_leaf_commands(subcommand, (*path, name))


def _require_success(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        raise RuntimeError(
            f"{response.request.url}: {response.status_code} {response.text[-1500:]}"
        )
    return response


def _wait_for_job(client: httpx.Client, response: httpx.Response) -> httpx.Response:
    if _require_success(response).status_code != 202:
        return response
    job_url = response.headers.get("location", f"/v1/jobs/{response.json()['id']}")
    while True:
        response = _require_success(client.get(job_url, params={"wait": 30}))
        state = response.json().get("state", "succeeded")
        if state == "succeeded":
            return response
        if state not in ("queued", "running"):
            raise RuntimeError(f"{job_url}: {response.text[:1500]}")
