"""Consolidates with OpenStack Watcher's vm_workload_consolidation, on a model held in memory.

Usage: watcher_consolidation.py PROBLEM.
`benchmarks.rebalance_peers` describes input and output. Watcher knows no groups: members of an
affinity group are excluded from its audit, and the checker refuses what breaks the others.
"""

import csv
import logging
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

from watcher.decision_engine.model import element, model_root
from watcher.decision_engine.strategy import strategies

logging.disable()


class NoMetrics:
    """Without metrics, Watcher counts each VM at its full size."""

    def __getattr__(self, _name):
        return lambda *_arguments, **_keywords: None


def derive_uuid(name):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, name))


model, nodes = model_root.ModelRoot(), {}
with Path(sys.argv[1]).open() as file:
    for row in csv.DictReader(file, delimiter="\t"):
        name = row["name"]
        sizes = {
            "uuid": derive_uuid(name),
            "vcpus": int(row["cores"]),
            "memory": int(row["memory_mb"]),
        }
        if row["host"]:
            excluded = bool(row["pinned"] or row["rack"])
            instance = element.Instance(name=name, disk=1, watcher_exclude=excluded, **sizes)
            model.add_instance(instance)
            model.map_instance(instance, nodes[row["host"]])
        else:
            reserved = dict.fromkeys(("memory_mb_reserved", "disk_gb_reserved", "vcpu_reserved"), 0)
            ratios = dict.fromkeys(("memory_ratio", "vcpu_ratio", "disk_ratio"), 1.0)
            nodes[name] = element.ComputeNode(
                hostname=name, disk=10**6, **sizes, **reserved, **ratios
            )
            model.add_node(nodes[name])

strategy = strategies.VMWorkloadConsolidation(SimpleNamespace(datasources=None))
strategy._compute_model, strategy._datasource_backend = model, NoMetrics()
strategy.do_execute()
for name, node in nodes.items():
    for instance in model.get_node_instances(node):
        print("placed", instance.name, name, sep="\t")
