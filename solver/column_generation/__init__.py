"""The pattern LP, and the heuristics that derive packings from it."""
