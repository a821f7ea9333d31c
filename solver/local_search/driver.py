"""The local-search loop: variable neighborhood descent over named operators.

See Mladenović and Hansen, "Variable neighborhood search", Computers & Operations Research 24, 1997.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from corepair.solver.budget import TimeBudget

_logger = logging.getLogger(__name__)


class Outcome(Enum):
    IMPROVED = auto()
    """The search continues with the first operator."""
    REJECTED = auto()
    """This candidate was no improvement. The same operator is called for its next candidate."""
    EXHAUSTED = auto()
    """The operator has no candidate left. The search continues with the next operator."""


@dataclass(slots=True)
class Progress:
    """The counters of one `LocalSearch.run` call."""

    attempts: int = 0
    consecutive_failures: int = 0


@dataclass(slots=True)
class OperatorStatistics:
    attempts: int = 0
    improvements: int = 0
    seconds: float = 0.0
    """Includes the searches that the operator runs itself."""


Operator = Callable[[], Outcome]
"""Attempts one change, and rolls it back unless it is accepted."""
StoppingCriterion = Callable[[Progress], bool]


def stop_after_attempts(max_attempts: int) -> StoppingCriterion:
    return lambda progress: progress.attempts >= max_attempts


def stop_after_failures(max_consecutive_failures: int) -> StoppingCriterion:
    return lambda progress: progress.consecutive_failures >= max_consecutive_failures


def stop_when(condition: Callable[[], bool]) -> StoppingCriterion:
    return lambda _: condition()


def as_operator(scan: Callable[[], object]) -> Operator:
    """Adapt a function that scans a whole neighborhood, and returns true if it improved."""
    return lambda: Outcome.IMPROVED if scan() else Outcome.EXHAUSTED


class LocalSearch:
    """One instance serves all searches of a planner, nested ones too, and sums their statistics."""

    def __init__(self, budget: TimeBudget) -> None:
        self.budget = budget
        self.statistics: defaultdict[str, OperatorStatistics] = defaultdict(OperatorStatistics)

    def run(self, operators: Mapping[str, Operator], *criteria: StoppingCriterion) -> bool:
        """Search until the last operator is exhausted, a criterion holds or the budget expires.

        Returns whether any operator improved.
        """
        names, index, progress = list(operators), 0, Progress()
        while index < len(names):
            if any(criterion(progress) for criterion in criteria) or self.budget.is_exhausted():
                break
            statistics, start_time = self.statistics[names[index]], time.perf_counter()
            outcome = operators[names[index]]()
            statistics.seconds += time.perf_counter() - start_time
            statistics.attempts += 1
            progress.attempts += 1
            if outcome is Outcome.IMPROVED:
                statistics.improvements += 1
                index = progress.consecutive_failures = 0
            else:
                progress.consecutive_failures += 1
                index += outcome is Outcome.EXHAUSTED
        return progress.attempts > progress.consecutive_failures

    def log_statistics(self) -> None:
        for name, statistics in self.statistics.items():
            _logger.debug(
                "operator %s: %d attempts, %d improvements, %.3f seconds",
                name,
                statistics.attempts,
                statistics.improvements,
                statistics.seconds,
            )
