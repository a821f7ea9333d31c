"""Reconciles the service's hosts, VMs and ledger with Nova."""
