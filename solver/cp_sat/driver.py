"""Runs CP-SAT on a model: deterministic, and interruptible by signals and by a `TimeBudget`."""

from concurrent.futures import ThreadPoolExecutor, wait

from ortools.sat.python import cp_model

from corepair.solver.budget import TimeBudget


def solve_model(
    model: cp_model.CpModel, work: float, budget: TimeBudget, *, tight_lp: bool = False
) -> tuple[cp_model.CpSolver, cp_model.CpSolverStatus]:
    """Search for `work` deterministic seconds. Results are repeatable unless `budget` ends first.

    `tight_lp` spends the work on a tighter LP instead of presolve, which proves packings sooner.
    """
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.max_deterministic_time = work
    solver.parameters.max_time_in_seconds = budget.remaining_seconds
    solver.parameters.catch_sigint_signal = False
    solver.parameters.absolute_gap_limit = 0
    if tight_lp:
        solver.parameters.linearization_level = 2
        solver.parameters.max_presolve_iterations = 1
        solver.parameters.cp_model_probing_level = 0
    # The search runs in another thread, so that this one can handle signals and poll `budget`.
    with ThreadPoolExecutor(1) as executor:
        search = executor.submit(solver.solve, model)
        try:
            while wait([search], 0.02).not_done and not budget.is_exhausted():
                pass
        finally:
            while not search.done():
                solver.stop_search()
                wait([search], 0.01)
    status = search.result()
    if status == cp_model.MODEL_INVALID:
        raise RuntimeError(f"CP-SAT rejected the model: {model.validate()}")
    if status not in (cp_model.OPTIMAL, cp_model.INFEASIBLE):
        budget.is_exhausted(0.01)  # Sets `stop_reason` if CP-SAT stopped just before the limit.
    return solver, status
