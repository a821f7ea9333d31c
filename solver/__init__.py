"""Search, with no I/O: admit one VM, pack, rebalance, order moves, bounds and what-if."""
