"""Charges, costs and delivery, computed from the usage ledger and the agents' samples."""
