"""Imports generated RVTools exports that are as wide as real ones."""

import csv
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import openpyxl

from benchmarks.harness import print_table, run_corepair
from corepair.solver.sample_fleet import generate_vms

OTHER_COLUMNS = 84


def generate_rvtools_tables(vms: int, seed: int = 0) -> dict[str, list[list[object]]]:
    rng, hosts = random.Random(seed), max(vms // 20, 1)
    extra_columns = [f"Column {n}" for n in range(OTHER_COLUMNS)]

    def generate_filler(name: str) -> list[object]:
        """As in real exports: mostly repeated words, then numbers, and a few unique strings."""
        text_cells = [
            rng.choice(("True", "False", "normal", "")) for _ in range(OTHER_COLUMNS - 30)
        ]
        return [
            *text_cells,
            *(rng.randrange(10**6) for _ in range(22)),
            *(f"{name}/{n}" for n in range(8)),
        ]

    vinfo: list[list[object]] = [
        ["VM", "Powerstate", "Template", "CPUs", "Memory", "Host", *extra_columns]
    ]
    vinfo += (
        [
            vm.name,
            "poweredOn",
            "False",
            vm.vcpus,
            vm.memory_mb,
            f"esx{n % hosts}",
            *generate_filler(vm.name),
        ]
        for n, vm in enumerate(generate_vms(vms, seed).values())
    )
    vhost: list[list[object]] = [["Host", "Cluster", "HT Active", "# Cores", "# Memory"]]
    vhost += ([f"esx{n}", f"c{n // 32}", "True", 48, 524288] for n in range(hosts))
    return {"vInfo": vinfo, "vHost": vhost}


def write_csv(tables: dict[str, list[list[object]]], directory: Path) -> list[Path]:
    paths = [directory / f"RVTools_tab{name}.csv" for name in tables]
    for path, rows in zip(paths, tables.values(), strict=True):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows(rows)
    return paths


def write_workbook(tables: dict[str, list[list[object]]], directory: Path) -> list[Path]:
    book = openpyxl.Workbook(write_only=True)
    for name, rows in tables.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(directory / "RVTools.xlsx")
    return [directory / "RVTools.xlsx"]


def measure_imports(directory: Path) -> Iterator[tuple[object, ...]]:
    cases = (
        ("xlsx", write_workbook, 20_000),
        ("CSV", write_csv, 20_000),
        ("CSV", write_csv, 200_000),
    )
    for kind, write, vms in cases:
        files = write(generate_rvtools_tables(vms), directory)
        output = directory / "fleet.json"
        run = run_corepair(
            "import", *files, "--boundary", "vm", "--output", output, "--json", repeats=3
        )
        yield kind, run.json["vms"], run.seconds, round(run.peak_mb)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ("Export", "VMs imported", "Seconds", "Peak MB"), measure_imports(Path(directory))
        )


if __name__ == "__main__":
    main()
