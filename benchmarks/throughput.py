"""The throughput model against published measurements, and against each source left out in turn.

python -m benchmarks.throughput
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import mean

from benchmarks.harness import print_table
from benchmarks.published_throughput import (
    HYPER_V,
    ROWS,
    Row,
    compute_errors,
    compute_hyper_v_error,
    compute_hyper_v_scores,
    compute_shares,
)
from corepair.placement.throughput import WORKLOADS, Workload

GRID = {
    "smt_gain": [step / 100 for step in range(15, 31)],
    "host_stall": [step / 50 for step in range(21)],
    "compute": [step / 50 for step in range(16)],
    "database": [step / 50 for step in range(26)],
    "wakeful": [step / 10 for step in range(11)],
}
ROUNDS = 3


def build_workloads(values: Mapping[str, float]) -> dict[str, Workload]:
    """A profile that has no value of its own is `compute`."""
    common = {key: values[key] for key in ("smt_gain", "host_stall")}
    return {name: Workload("", values.get(name, values["compute"]), **common) for name in WORKLOADS}


def fit_parameters(
    rows: Sequence[Row], profiles: set[str], with_hyper_v: bool
) -> dict[str, Workload]:
    """Start from no effect at all, so that what the rows do not inform stays unknown."""

    def compute_loss(values: Mapping[str, float]) -> float:
        workloads = build_workloads(values)
        table = (
            compute_hyper_v_error(workloads["compute"]) * 3 * len(HYPER_V) if with_hyper_v else 0
        )
        return round(sum(compute_errors(rows, workloads)) + table, 9)

    informed = profiles & {row.workload for row in rows} | {"smt_gain", "host_stall", "compute"}
    values = {key: choices[0] for key, choices in GRID.items() if key in informed}
    for key in [*values] * ROUNDS:
        values = min(({**values, key: choice} for choice in GRID[key]), key=compute_loss)
    return build_workloads(values)


def cross_validate(profiles: set[str]) -> dict[str, str]:
    """The mean error on each source, when the parameters are fitted to the others."""
    found = {}
    for source in dict.fromkeys(row.source for row in ROWS):
        workloads = fit_parameters([row for row in ROWS if row.source != source], profiles, True)
        found[source] = compute_errors([row for row in ROWS if row.source == source], workloads)
    found["Any of these four"] = [error for errors in found.values() for error in errors]
    table = compute_hyper_v_error(fit_parameters(ROWS, profiles, with_hyper_v=False)["compute"])
    points = {source: f"{mean(errors) * 100:.1f} points" for source, errors in found.items()}
    return {"Hyper-V": f"{table:.1%}", **points}


def build_published_rows() -> Iterator[list[str]]:
    for row in ROWS:
        cells = [row.source, row.name, row.workload]
        for (low, expected, high), published in compute_shares(row, WORKLOADS[row.workload]):
            cells += [f"{published:.2f}", f"{expected:.2f} ({low:.2f} to {high:.2f})"]
        yield [*cells, row.assumed]


def main() -> None:
    pairs = [pair for row in ROWS for pair in compute_shares(row, WORKLOADS[row.workload])]
    inside = sum(low <= published <= high for (low, _, high), published in pairs)
    by_default = compute_errors(ROWS, dict.fromkeys(WORKLOADS, WORKLOADS["compute"]))
    print_table(
        ("Rows", "Mean error on the rows that it was fitted to"),
        [
            ("Hyper-V table, with one scale factor", f"{compute_hyper_v_error():.1%}"),
            (
                f"The other {len(pairs)} values",
                f"{mean(compute_errors(ROWS)) * 100:.1f} points; "
                f"{inside} are inside the model's range",
            ),
            ("The same, with `compute` for every row", f"{mean(by_default) * 100:.1f} points"),
        ],
    )
    scores = [f"{modelled:.0f} ({published})" for modelled, published in compute_hyper_v_scores()]
    print_table(
        ("VMs", "Classic", "Core scheduler", "SMT off"),
        ([count, *scores[3 * at : 3 * at + 3]] for at, count in enumerate(HYPER_V)),
    )
    print_table(
        ("Source", "Row", "Workload", "SMT off", "Model", "Core scheduling", "Model", "Assumed"),
        build_published_rows(),
    )
    alone, chosen = cross_validate(set()), cross_validate(set(WORKLOADS))
    print_table(
        ("Source left out", "With `compute` for every row", "With each row's workload"),
        ((source, alone[source], chosen[source]) for source in alone),
    )


if __name__ == "__main__":
    main()
