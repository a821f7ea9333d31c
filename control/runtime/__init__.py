"""Logging, metrics, threads and process initialization."""
