"""The pricing subproblem: a bounded two-dimensional knapsack, solved by dynamic programming."""

import numpy as np

from corepair.solver.state import Floats, Ints

_MAX_CELLS = 100_000
_MIN_MEMORY_STEPS = 256


class Knapsack:
    """One table over cores and memory gives the optimum for every row of `capacities`.

    Memory is counted in the greatest common divisor of `sizes`. If that table is too large, the
    unit grows. Sizes are then rounded up, so that patterns are feasible, or with `optimistic`
    down, so that values are upper bounds.
    """

    def __init__(
        self, sizes: Ints, counts: Ints, capacities: Ints, *, optimistic: bool = False
    ) -> None:
        counts = np.where((sizes <= capacities.max(axis=0)).all(axis=1), counts, 0)
        capacities = np.minimum(capacities, counts @ sizes)
        max_cores, max_memory_mb = capacities.max(axis=0)
        unit = np.maximum(np.gcd.reduce(sizes[counts > 0], axis=0), 1)
        memory_steps = max(_MAX_CELLS // (max_cores // unit[0] + 1), _MIN_MEMORY_STEPS)
        self.is_exact = bool(max_memory_mb // unit[1] <= memory_steps)
        if not self.is_exact:
            # Most flavors are multiples of a power of two, and stay exact under such a unit.
            unit[1] = 1 << int(max_memory_mb // memory_steps).bit_length()
        self._sizes = sizes // unit if optimistic else -(-sizes // unit)
        self._capacities = capacities // unit
        self._max_capacity = self._capacities.max(axis=0)
        max_counts = np.where(
            self._sizes > 0, self._max_capacity // np.maximum(self._sizes, 1), counts[:, None]
        )
        self._chunks = [
            (item, count)
            for item, max_count in enumerate(np.minimum(max_counts.min(axis=1), counts).tolist())
            for count in _split_binary(max_count)
        ]
        self.work = len(self._chunks) * (int((self._max_capacity + 1).prod()) + 20_000)
        """An estimate of the table cells that one call of `find_best_patterns` visits."""

    def find_best_patterns(self, values: Floats) -> tuple[Floats, Ints]:
        """Return the maximum value for each capacity, and the item counts that reach it."""
        table = np.zeros(self._max_capacity + 1)
        height, width = table.shape
        decisions = []
        for item, count in self._chunks:
            if values[item] > 1e-12:
                cores, memory = (self._sizes[item] * count).tolist()
                included = table[: height - cores, : width - memory] + values[item] * count
                excluded = table[cores:, memory:]
                decisions.append((item, count, cores, memory, included > excluded))
                np.maximum(excluded, included, out=excluded)
        rows, columns = self._capacities.T.copy()
        best_values = table[rows, columns]
        patterns = np.zeros((len(rows), len(values)), np.int64)
        for item, count, cores, memory, is_included in reversed(decisions):
            indexes = np.flatnonzero((rows >= cores) & (columns >= memory))
            indexes = indexes[is_included[rows[indexes] - cores, columns[indexes] - memory]]
            patterns[indexes, item] += count
            rows[indexes] -= cores
            columns[indexes] -= memory
        return best_values, patterns


def _split_binary(max_count: int) -> list[int]:
    """Return counts whose subset sums cover 0 to `max_count`."""
    powers = [1 << bit for bit in range((max_count + 1).bit_length() - 1)]
    return powers + ([max_count - sum(powers)] if max_count > sum(powers) else [])
