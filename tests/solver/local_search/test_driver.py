import logging

from corepair.solver.budget import TimeBudget
from corepair.solver.local_search.driver import (
    LocalSearch,
    Outcome,
    as_operator,
    stop_after_attempts,
    stop_after_failures,
    stop_when,
)

OUTCOMES = {"+": Outcome.IMPROVED, "-": Outcome.REJECTED, ".": Outcome.EXHAUSTED}


def run_scripts(search, *criteria, **scripts):
    """Run operators that return scripted outcomes. Returns the call order and the result."""
    calls = []

    def make_operator(name):
        outcomes = iter(scripts[name])
        return lambda: calls.append(name) or OUTCOMES[next(outcomes)]

    improved = search.run({name: make_operator(name) for name in scripts}, *criteria)
    return "".join(calls), improved


def test_run_repeats_rejected_operator_and_restarts_after_improvement():
    assert run_scripts(LocalSearch(TimeBudget()), a="-..", b="-+.") == ("aabbab", True)


def test_run_without_improvement_returns_false():
    assert run_scripts(LocalSearch(TimeBudget()), a="-.", b=".") == ("aab", False)


def test_failure_limit_counts_only_consecutive_failures():
    search = LocalSearch(TimeBudget())
    assert run_scripts(search, stop_after_failures(2), a="-+-+--+") == ("a" * 6, True)


def test_attempt_limit_includes_improvements():
    assert run_scripts(LocalSearch(TimeBudget()), stop_after_attempts(2), a="+++") == ("aa", True)


def test_condition_stops_search_between_attempts():
    items = [1, 2, 3]
    LocalSearch(TimeBudget()).run(
        {"pop": as_operator(items.pop)}, stop_when(lambda: len(items) == 1)
    )
    assert items == [1]


def test_expired_budget_calls_no_operator():
    assert run_scripts(LocalSearch(TimeBudget(should_stop=lambda: True)), a="+") == ("", False)


def test_debug_log_sums_statistics_over_runs(caplog):
    search = LocalSearch(TimeBudget())
    run_scripts(search, a="+-.", b=".")
    run_scripts(search, a="+.")
    with caplog.at_level(logging.DEBUG, "corepair.solver"):
        search.log_statistics()
    assert [message.rsplit(",", 1)[0] for message in caplog.messages] == [
        "operator a: 5 attempts, 2 improvements",
        "operator b: 1 attempts, 0 improvements",
    ]
