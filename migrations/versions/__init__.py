"""One revision per area, in a single chain."""
