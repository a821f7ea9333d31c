"""Tiers, tenants' tier assignments, and the isolation policy that they give each VM."""
