"""Loads a fleet file into the live fleet without undoing changes made through the service."""
