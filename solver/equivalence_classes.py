"""Partitions VMs and hosts by key. Classes are in order of their first member."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np

from corepair.placement.capacity import HostCapacity
from corepair.solver.state import ClusterState, Indexes

_Key = TypeVar("_Key", bound=Hashable)
_Item = TypeVar("_Item")


def group_by_key(
    items: Iterable[_Item], get_key: Callable[[_Item], _Key]
) -> defaultdict[_Key, list[_Item]]:
    classes: defaultdict[_Key, list[_Item]] = defaultdict(list)
    for item in items:
        classes[get_key(item)].append(item)
    return classes


def index_keys(keys: Iterable[_Key]) -> tuple[dict[_Key, int], Indexes]:
    """The index of each distinct key, and that index for each element of `keys`."""
    indexes: dict[_Key, int] = {}
    return indexes, np.array([indexes.setdefault(key, len(indexes)) for key in keys], np.intp)


def index_cost_models(state: ClusterState) -> tuple[list[HostCapacity], Indexes]:
    """One capacity per set of hosts that charge every VM the same cores, and each host's set."""
    capacities = [load.capacity for load in state.loads]
    keys = [(capacity.width, capacity.supports_shared_domains) for capacity in capacities]
    return list(dict(zip(keys, capacities, strict=True)).values()), index_keys(keys)[1]
