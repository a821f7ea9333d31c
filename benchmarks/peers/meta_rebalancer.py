"""Consolidates with Meta's Rebalancer, which can express the whole capacity rule.

Usage: meta_rebalancer.py PROBLEM SECONDS. `benchmarks.rebalance_peers` describes input and output.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

from rebalancer import ProblemSolver

ABSOLUTE = 1  # The binding refuses the name that its own type hints give.

with Path(sys.argv[1]).open() as file:
    rows = list(csv.DictReader(file, delimiter="\t"))
hosts = [row for row in rows if not row["host"]]
vms = [row for row in rows if row["host"]]


def extract_column(items, key, unit=1):
    return {item["name"]: float(item[key]) / unit for item in items}


def partition_vms(key):
    parts = defaultdict(list)
    for vm in vms:
        if vm[key]:
            parts[vm[key]].append(vm["name"])
    return dict(parts)


def add_constraint(spec, name, **fields):
    solver.add_constraint({spec: {"name": name, **fields}})


solver = ProblemSolver(service_name="corepair", service_scope="benchmark")
solver.set_object_name("vm").set_container_name("host")
solver.set_assignment({host["name"]: [] for host in hosts} | partition_vms("host"))
for key, unit in ("cores", 1), ("memory_mb", 1024):
    solver.add_object_dimension(key, extract_column(vms, key, unit))
    solver.add_container_dimension(key, extract_column(hosts, key, unit))
add_constraint("capacitySpec", "memory", scope="host", dimension="memory_mb")
if any(float(vm["cores"]) % 1 for vm in vms):
    solver.add_partition("domain", partition_vms("domain"))
    add_constraint(
        "capacityWithGroupPresenceSpec",
        "cores",
        scope="host",
        partition="domain",
        dimension="cores",
        roundUpGroupUtilOnScopeItem=True,
        groupToPresenceWeight={"type": ABSOLUTE, "globalLimit": 0.0},
        scopeItemToLimit={"type": ABSOLUTE, "scopeItemLimits": extract_column(hosts, "cores")},
    )
else:
    add_constraint("capacitySpec", "cores", scope="host", dimension="cores")
if pinned := partition_vms("pinned"):
    add_constraint("avoidMovingSpec", "pinned", objects=pinned["yes"])
if apart := partition_vms("apart"):
    solver.add_partition("apart", apart)
    limit = {"type": ABSOLUTE, "globalLimit": 1.0}
    add_constraint("groupCountSpec", "apart", scope="host", partitionName="apart", limit=limit)
if bound := [vm for vm in vms if vm["rack"]]:
    solver.add_scope("rack", {host["name"]: host["rack"] for host in hosts})
    racks = {host["rack"] for host in hosts}
    barred = [{"object": vm["name"], "scopeItems": sorted(racks - {vm["rack"]})} for vm in bound]
    add_constraint("avoidAssignmentsSpec", "racks", scope="rack", assignments=barred)
solver.add_goal(
    {"minimizeContainersSpec": {"name": "hosts", "scope": "host", "dimension": "cores"}}
)
moves = [{"singleMoveTypeSpec": {}}, {"swapMoveTypeSpec": {}}]
solver.add_solver({"localSearchSolverSpec": {"solveTime": int(sys.argv[2]), "moveTypeList": moves}})
for name, host in solver.solve()["assignment"].items():
    print("placed", name, host, sep="\t")
