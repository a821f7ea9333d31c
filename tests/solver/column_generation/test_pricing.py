from itertools import product

import numpy as np
import pytest

from corepair.solver.column_generation.pricing import Knapsack


def generate_problem(seed, memory_unit):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, [7, 40 * memory_unit], (4, 2))
    capacities = rng.integers(1, [20, 100 * memory_unit], (5, 2))
    return sizes, rng.integers(0, 6, 4), capacities, rng.random(4)


def enumerate_best_values(sizes, counts, capacities, values):
    patterns = np.array(list(product(*(range(count + 1) for count in counts))))
    return [
        (patterns @ values)[(patterns @ sizes <= capacity).all(axis=1)].max()
        for capacity in capacities
    ]


@pytest.mark.parametrize("seed", range(20))
def test_knapsack_finds_the_best_pattern_for_each_capacity(seed):
    sizes, counts, capacities, values = generate_problem(seed, 1)
    pattern_values, patterns = Knapsack(sizes, counts, capacities).find_best_patterns(values)
    assert pattern_values == pytest.approx(enumerate_best_values(sizes, counts, capacities, values))
    assert patterns @ values == pytest.approx(pattern_values)
    assert (patterns @ sizes <= capacities).all() and (patterns <= counts).all()


@pytest.mark.parametrize("seed", range(20))
def test_rounded_memory_gives_feasible_patterns_and_an_optimistic_bound(seed):
    sizes, counts, _, values = generate_problem(seed, 100_000)
    capacities = counts @ sizes + np.array([[0, 0], [0, -1]]) * counts.any()
    pattern_values, patterns = Knapsack(sizes, counts, capacities).find_best_patterns(values)
    upper_bounds, _ = Knapsack(sizes, counts, capacities, optimistic=True).find_best_patterns(
        values
    )
    best = np.array(enumerate_best_values(sizes, counts, capacities, values))
    assert (patterns @ sizes <= capacities).all()
    assert (pattern_values <= best + 1e-9).all() and (best <= upper_bounds + 1e-9).all()
