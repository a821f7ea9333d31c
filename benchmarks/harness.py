"""Times whole processes and prints results as Markdown tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

COREPAIR = (sys.executable, "-m", "corepair.cli")


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    status: int
    output: str

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def get_shared_path(relative: str) -> Path:
    root = os.environ.get("COREPAIR_SHARED")
    if not root or not Path(root, relative).exists():
        sys.exit(f"set COREPAIR_SHARED to the directory that holds {relative}")
    return Path(root, relative)


def run_process(*command: object, repeats: int = 1) -> Run:
    """Run a command from start to exit, and give the median time. A status above 1 is an error."""
    runs = [_run_once([str(word) for word in command]) for _ in range(repeats)]
    return replace(runs[-1], seconds=statistics.median(run.seconds for run in runs))


def run_corepair(*arguments: object, repeats: int = 1) -> Run:
    return run_process(*COREPAIR, *arguments, repeats=repeats)


def _run_once(command: list[str]) -> Run:
    # Linux counts the size of the forking process in its child's peak, so a small one forks.
    with tempfile.NamedTemporaryFile("r") as report:
        launcher = [sys.executable, "-I", "-S", "-c", _LAUNCHER, report.name, *command]
        done = subprocess.run(launcher, capture_output=True, text=True, check=True)
        seconds, cpu_seconds, peak_kb, status = map(float, report.read().split())
    if status not in (0, 1) or "Traceback" in done.stderr:
        raise RuntimeError(f"{' '.join(command)} ended with {status:.0f}:\n{done.stderr}")
    return Run(seconds, cpu_seconds, peak_kb / 1024, int(status), done.stdout)


_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
with open(sys.argv[1], "w") as report:
    print(seconds, cpu_seconds, usage.ru_maxrss, os.waitstatus_to_exitcode(status), file=report)
"""


def read_peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def compute_percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[min(int(len(samples) * share), len(samples) - 1)]


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Rows are printed as they come, so a generator shows progress."""
    print(f"| {' | '.join(headers)} |\n|{' --- |' * len(headers)}")
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)
    print()


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if isinstance(value, float):
        return f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
