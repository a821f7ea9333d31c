"""Turns a target assignment into ordered, batched and explained migrations."""
