"""Converts RVTools, OpenStack and generic inventory exports to a fleet."""
