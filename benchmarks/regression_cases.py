"""The commands that `benchmarks.regression` compares: every solver benchmark and shared fleet."""

import json
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from benchmarks import place, rebalance, whatif
from benchmarks.harness import get_shared_path
from benchmarks.replay import TRACE
from corepair.formats.fleet_file import write_fleet
from corepair.placement.model import Fleet
from corepair.solver.sample_fleet import place_randomly

_HARD_FLEETS = ("huawei-spread", "nearly-full")


def write_cases(directory: Path) -> Iterator[tuple[str, list[str]]]:
    """Write the generated inputs, and yield each case's name and command arguments."""
    paths = (directory / f"fleet-{index}.json" for index in count())

    def save_fleet(fleet: Fleet | Path) -> str:
        if isinstance(fleet, Path):
            return str(fleet)
        write_fleet(fleet, path := next(paths))
        return str(path)

    public_fleets = sorted(get_shared_path("data/fleets/public").glob("*.json"))
    packing_inputs = chain(
        place.generate_target_fleets(),
        place.generate_shape_fleets(),
        ((path.name, path) for path in public_fleets if path.name.startswith("vmp")),
    )
    for name, fleet in packing_inputs:
        path = save_fleet(fleet)
        is_azure = name.startswith(("unplaced-5k.json", "100,000"))
        for strategy in ("pack", "balanced", "spread") if is_azure else ("pack",):
            yield f"place {strategy}: {name}", ["place", path, "--strategy", strategy]

    rebalancing_inputs = chain(
        rebalance.generate_target_cases(),
        rebalance.generate_size_cases(),
        rebalance.generate_shape_cases(),
        ((name, rebalance.CONTESTS[name](), "consolidate") for name in _HARD_FLEETS),
        ((path.name, path, "consolidate") for path in public_fleets if "balcon" in path.name),
    )
    for name, fleet, goal in rebalancing_inputs:
        yield f"rebalance {goal}: {name}", ["rebalance", save_fleet(fleet), "--goal", *goal.split()]

    (scenarios := directory / "scenarios.json").write_text(json.dumps(whatif.SCENARIOS))
    for name, is_equal in ("equal hosts", True), ("unequal hosts", False):
        path = save_fleet(
            place_randomly(whatif.generate_benchmark_fleet(1000, 1, equal=is_equal), 1)
        )
        for command in whatif.QUESTIONS:
            question, *options = command.split()
            options += [str(scenarios)] * (question == "scenarios")
            yield f"whatif {command}: {name}", ["whatif", question, path, *options]

    inputs = [
        str(get_shared_path(TRACE)),
        "--fleet",
        str(get_shared_path("data/fleets/empty-500.json")),
    ]
    yield "replay: Azure trace", ["replay", *inputs, "--stop-at-refusal", "--no-baselines"]
