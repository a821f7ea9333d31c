"""Times `corepair rebalance` as a whole process, against its targets and beside its peers.

The peers run if they are installed, as docs/benchmarks/rebalance.md describes.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from benchmarks import rebalance_fleets as fleets
from benchmarks.harness import Run, print_table, run_corepair, run_process
from benchmarks.rebalance_peers import (
    are_peers_installed,
    build_peer_commands,
    validate_peer_output,
)
from corepair.formats.fleet_file import write_fleet
from corepair.placement.model import Fleet
from corepair.placement.plan import Plan, deserialize_plan
from corepair.placement.plan_checker import check_plan

CONTESTS: dict[str, Callable[[], Fleet]] = {
    "spread-cpu-bound": lambda: fleets.read_shared_fleet("spread-cpu-bound"),
    "spread-two-resources": lambda: fleets.read_shared_fleet("spread-two-resources"),
    "huawei-spread": fleets.generate_huawei_spread,
    "nearly-full": fleets.generate_nearly_full,
}
Case = tuple[str, Fleet, str]
"""A name, the fleet, and the goal with its options."""
_GRACE_SECONDS = 20


@dataclass(frozen=True)
class Result:
    fleet: str
    solver: str
    hosts: int | None
    """None if it gave no answer in time."""
    moves: int
    refused: int
    seconds: float
    peak_mb: float


def _run_rebalance(
    fleet: Fleet, directory: Path, *options: object, repeats: int = 1
) -> tuple[Plan, Run]:
    write_fleet(fleet, directory / "fleet.json")
    done = run_corepair("rebalance", directory / "fleet.json", *options, "--json", repeats=repeats)
    plan = deserialize_plan(done.json)
    if fault := check_plan(fleet, plan.waves, plan.limits):
        sys.exit(f"an illegal plan: {fault}")
    return plan, done


def generate_target_cases() -> Iterator[Case]:
    spread = fleets.read_shared_fleet("spread-cpu-bound")
    for goal in "consolidate", "consolidate --max-moves 1183", "pair", "drain --host h0", "balance":
        yield "spread-cpu-bound", spread, goal
    yield "spread-two-resources", fleets.read_shared_fleet("spread-two-resources"), "consolidate"


def generate_size_cases() -> Iterator[Case]:
    for vms in 10_000, 100_000:
        fleet = fleets.generate_spread_fleet(vms)
        for goal in "consolidate", "pair", "pair --n-plus-one", "drain --host h0":
            yield f"{vms:,} VMs", fleet, goal


def generate_shape_cases() -> Iterator[Case]:
    for seed, shape in enumerate(fleets.SHAPES, 11):
        yield shape, fleets.generate_spread_fleet(5000, seed, shape), "consolidate"
    for seed in 11, 12:
        yield f"huawei-spread, seed {seed}", fleets.generate_huawei_spread(seed), "consolidate"
    for seed in 11, 12:
        yield f"nearly-full, seed {seed}", fleets.generate_nearly_full(seed=seed), "consolidate"
    yield "nearly-full, seed 11", fleets.generate_nearly_full(seed=11), "drain --host h0"


def _measure_cases(cases: Iterator[Case], directory: Path) -> Iterator[tuple[object, ...]]:
    for name, fleet, goal in cases:
        repeats = 3 if name.startswith("spread") else 1
        plan, done = _run_rebalance(fleet, directory, "--goal", *goal.split(), repeats=repeats)
        before = getattr(plan.before, plan.objective, "")
        figures = before, plan.value, plan.bound, f"{plan.gap:.1%}", len(plan.moves)
        yield name, f"`{goal}`", *figures, done.seconds, round(done.peak_mb)


def _compare_with_peers(name: str, directory: Path, seconds: int) -> Iterator[Result]:
    fleet = CONTESTS[name]()

    def build_result(solver: str, plan: Plan, done: Run) -> Result:
        hosts, moves = plan.after.hosts_used, len(plan.moves)
        return Result(name, solver, hosts, moves, 0, done.seconds, done.peak_mb)

    plan, done = _run_rebalance(fleet, directory, "--goal", "consolidate")
    yield Result(name, "before", plan.before.hosts_used, 0, 0, 0, 0)
    yield Result(name, "bound", int(plan.bound), 0, 0, 0, 0)
    yield build_result("corepair", plan, done)

    def run_peer(solver: str, command: list[object], limit: int) -> Result:
        # A peer that `timeout` ends counts as having run, with no answer.
        done = run_process(
            "sh", "-c", 'timeout "$@" || [ $? = 124 ]', "sh", limit + _GRACE_SECONDS, *command
        )
        hosts, moves, refused = (
            validate_peer_output(fleet, done.output) if "placed" in done.output else (None, 0, 0)
        )
        return Result(name, solver, hosts, moves, refused, done.seconds, done.peak_mb)

    commands = build_peer_commands(fleet, directory, [seconds // 20, seconds], seconds // 2)
    peer_results = [
        run_peer("Rebalancer", command, seconds) for command in commands.pop("Rebalancer")
    ]
    with ThreadPoolExecutor(2) as pool:  # The others search on one thread each.
        peer_results += pool.map(
            lambda solver: run_peer(solver, commands[solver][0], seconds // 2), commands
        )
    yield from peer_results
    # Limiting corepair to each peer's move count makes the host counts comparable.
    longest = {
        peer_result.solver: peer_result.moves for peer_result in peer_results if peer_result.moves
    }
    for moves in sorted(set(longest.values())):
        limited = _run_rebalance(fleet, directory, "--goal", "consolidate", "--max-moves", moves)
        yield build_result(f"corepair --max-moves {moves}", *limited)


def _print_peer_table(names: list[str], directory: Path, seconds: int, path: Path) -> None:
    def generate_rows() -> Iterator[tuple[object, ...]]:
        for name in names:
            for result in _compare_with_peers(name, directory, seconds):
                with path.open("a") as file:
                    print(json.dumps(asdict(result)), file=file)
                yield (*astuple(result)[:-1], round(result.peak_mb))

    print_table(("Fleet", "Solver", "Hosts", "Moves", "Refused", "Seconds", "MB"), generate_rows())


def _plot_results(path: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    results = [Result(**json.loads(line)) for line in path.read_text().splitlines()]
    names = list(dict.fromkeys(result.fleet for result in results))
    figure = Figure(figsize=(3.4 * len(names), 6.4), layout="constrained")
    axes = figure.subplots(2, len(names), squeeze=False, sharey="col")
    for column, name in enumerate(names):
        own = [result for result in results if result.fleet == name and result.hosts]
        for axis, key in zip(axes[:, column], ("seconds", "moves"), strict=True):
            for level, style in ("before", ":"), ("bound", "--"):
                hosts = next(result.hosts for result in own if result.solver == level)
                axis.axhline(hosts, color="grey", linestyle=style, linewidth=1, label=level)
            for solver, marker in (
                ("corepair", "o"),
                ("Rebalancer", "s"),
                ("BtrPlace", "^"),
                ("Watcher", "D"),
            ):
                limited = key == "moves"
                runs = [r for r in own if (r.solver.split()[0] if limited else r.solver) == solver]
                points = sorted((getattr(result, key), result.hosts) for result in runs)
                axis.plot(
                    [x for x, _ in points], [y for _, y in points], marker + "-", label=solver
                )
            axis.set(xlabel=key, ylabel="hosts in use")
        axes[0, column].set(title=name, xscale="log", xlim=(0.2, 120))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(picture, dpi=90)


def main() -> None:
    tables = {
        "targets": generate_target_cases,
        "sizes": generate_size_cases,
        "shapes": generate_shape_cases,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*tables, *CONTESTS, "plot"], help="default: all of them")
    add("--seconds", type=int, default=60, help="Rebalancer's time limit")
    add("--results", type=Path, help="keep the contests' results here, to plot several runs")
    add("--picture", type=Path, default=Path("docs/benchmarks/rebalance.png"))
    arguments = parser.parse_args()
    parts = arguments.only or [*tables, *([*CONTESTS, "plot"] if are_peers_installed() else [])]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        results = arguments.results or directory / "results.jsonl"
        for part in filter(tables.__contains__, parts):
            headers = "Fleet", "Goal", "Before", "After", "Bound", "Gap", "Moves", "Seconds", "MB"
            print_table(headers, _measure_cases(tables[part](), directory))
        if contests := [part for part in parts if part in CONTESTS]:
            _print_peer_table(contests, directory, arguments.seconds, results)
        if "plot" in parts:
            _plot_results(results, arguments.picture)


if __name__ == "__main__":
    main()
