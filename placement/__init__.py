"""The model and its constraints, with no I/O. Requires only the standard library."""
