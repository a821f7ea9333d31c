"""Bounds that no feasible solution can improve on."""
