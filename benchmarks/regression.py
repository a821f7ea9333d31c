"""Compares this checkout's solver results and CPU times with those of an earlier commit.

python -m benchmarks.regression REVISION [--only REGEX] [--repeats N] [--cache DIRECTORY]

Exits with 1 if any case is worse in a result or a bound, needs over 2% more moves, or takes over
1.2 times as long. A what-if answer must be identical. The two versions alternate, so both see the
same machine load.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import COREPAIR, print_table, run_process
from benchmarks.regression_cases import write_cases

REPOSITORY = Path(__file__).resolve().parents[1]
MAX_MOVE_RATIO = 1.02
MAX_TIME_RATIO = 1.2
HIGHER_IS_BETTER = {"bound", "vcpus"}
Metrics = dict[str, Any]


def extract_metrics(command: str, result: dict[str, Any]) -> Metrics:
    if command == "place":
        metrics = {"hosts": result["hosts_used"], "bound": result["hosts_bound"]}
        if result["objective"] == "peak_load":
            metrics = {"peak": result["value"], "bound": result["bound"]}
        return metrics | {"unplaced": len(result["unplaced"])}
    if command == "rebalance":
        metrics = {result["objective"]: result["value"], "bound": result["bound"]}
        return metrics | {"moves": result["moves"], "blocked": len(result["blocked"])}
    if command == "replay":
        return {"vcpus": result["vcpus_at_first_refusal"]}
    result_json = json.dumps(result | {"seconds": None}, sort_keys=True)
    return {"checksum": f"{zlib.crc32(result_json.encode()):08x}"}


def measure_case(checkout: Path, arguments: list[str]) -> Metrics:
    process = run_process("env", f"PYTHONPATH={checkout / 'src'}", *COREPAIR, *arguments, "--json")
    return extract_metrics(arguments[0], process.json) | {"seconds": process.cpu_seconds}


def find_regressions(old: Metrics, new: Metrics) -> Iterator[str]:
    for key, old_value in old.items():
        new_value = new.get(key)
        if isinstance(old_value, str):
            is_worse = new_value != old_value
        elif key in HIGHER_IS_BETTER:
            is_worse = new_value is None or new_value < old_value
        else:
            ratio = {"moves": MAX_MOVE_RATIO, "seconds": MAX_TIME_RATIO}.get(key, 1)
            is_worse = new_value is None or new_value > old_value * ratio
        if is_worse:
            yield key


def format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{key} {value}" for key, value in metrics.items() if key != "seconds")


def compare_case(baseline: Path, arguments: list[str], repeats: int) -> tuple[Metrics, Metrics]:
    """The fastest run of each version. Only a case that looks slower is run again."""
    old_runs, new_runs = [], []
    for _ in range(repeats):
        old_runs.append(measure_case(baseline, arguments))
        new_runs.append(measure_case(REPOSITORY, arguments))
        old, new = (min(runs, key=lambda run: run["seconds"]) for runs in (old_runs, new_runs))
        if "seconds" not in find_regressions(old, new):
            break
    return old, new


def prepare_baseline(revision: str, cache: Path) -> Path:
    checkout = cache / revision
    if not checkout.exists():
        archive = subprocess.check_output(["git", "archive", revision], cwd=REPOSITORY)
        checkout.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
    for root in checkout, REPOSITORY:
        subprocess.run(
            [sys.executable, "-m", "compileall", "-qx", r"/\.|tests", str(root)], check=True
        )
    return checkout


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("--only", default="", help="run the cases whose name matches this regex")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keep the generated inputs in this directory")
    options = parser.parse_args()
    failed_cases = []

    def compare_cases(cache: Path) -> Iterator[tuple[object, ...]]:
        baseline = prepare_baseline(options.revision, cache)
        if not (index := cache / "cases.json").exists():
            index.write_text(json.dumps(dict(write_cases(cache))))
        for name, arguments in json.loads(index.read_text()).items():
            if re.search(options.only, name):
                old, new = compare_case(baseline, arguments, options.repeats)
                if regressions := ", ".join(find_regressions(old, new)):
                    failed_cases.append(name)
                before, after = format_metrics(old), format_metrics(new)
                times = old["seconds"], new["seconds"] / old["seconds"]
                yield name, before, "same" if after == before else after, *times, regressions

    with tempfile.TemporaryDirectory() as directory:
        headers = "Case", "Baseline", "Now", "Baseline CPU (s)", "Time ratio", "Worse"
        print_table(headers, compare_cases(options.cache or Path(directory)))
    return int(bool(failed_cases))


if __name__ == "__main__":
    sys.exit(main())
