"""Serves the Nova filter: scheduling requests and the fallback policy."""
