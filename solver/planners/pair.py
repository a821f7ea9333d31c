"""The pair planner minimizes stranded threads."""

import math
from functools import partial
from typing import Any

from corepair.solver.bounds.stranded_threads import compute_min_stranded_threads
from corepair.solver.local_search import domain_pairing
from corepair.solver.local_search.domain_pairing import count_stranded_threads
from corepair.solver.local_search.driver import as_operator, stop_when
from corepair.solver.local_search.ejection_chain import EjectionChain


def pair_vms(chain: EjectionChain) -> int:
    """Returns a lower bound on the stranded threads."""
    context, state = chain.context, chain.context.state
    bound, arguments = compute_min_stranded_threads(context), (chain, math.inf, context.open_hosts)
    stages: list[partial[Any]] = [
        partial(domain_pairing.pair_by_relocation, *arguments),
        partial(domain_pairing.relocate_to_single_cores, context),
        partial(domain_pairing.pair_by_compound_moves, *arguments),
    ]

    context.search.run(
        {stage.func.__name__: as_operator(stage) for stage in stages},
        stop_when(lambda: count_stranded_threads(state) <= bound),
    )
    return bound
