"""A minimization LP that is built column by column and solved with GLOP."""

import math
from collections.abc import Iterable
from typing import Any

from corepair.solver.budget import TimeBudget

Row = Any
Column = Any
"""OR-Tools' `Constraint` and `Variable`, which have no type stubs."""

_MAX_SOLVE_SECONDS = 3600


class LinearProgram:
    def __init__(self, *, warm_start: bool = False) -> None:
        """`warm_start` disables presolve, so that each solve starts from the previous basis."""
        from ortools.linear_solver import pywraplp  # type: ignore[import-untyped]

        self._solver = pywraplp.Solver.CreateSolver("GLOP")
        self._objective = self._solver.Objective()
        if warm_start:
            self._solver.SetSolverSpecificParametersAsString("use_preprocessing: false")

    @property
    def objective_value(self) -> float:
        return float(self._objective.Value())

    def add_row(self, lower: float = -math.inf, upper: float = math.inf) -> Row:
        return self._solver.Constraint(lower, upper)

    def add_column(
        self, cost: float, coefficients: Iterable[tuple[Row, float]], upper: float = math.inf
    ) -> Column:
        """Add a non-negative variable."""
        column = self._solver.NumVar(0, upper, "")
        for row, coefficient in ((self._objective, cost), *coefficients):
            if coefficient:
                row.SetCoefficient(column, coefficient)
        return column

    def solve_to_optimality(self, budget: TimeBudget) -> bool:
        """Return False if the LP has no optimum, or if `budget` expires first."""
        self._solver.SetTimeLimit(int(min(budget.remaining_seconds, _MAX_SOLVE_SECONDS) * 1000) + 1)
        return bool(self._solver.Solve() == self._solver.OPTIMAL)
