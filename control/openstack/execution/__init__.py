"""Executes approved plans through Nova."""
