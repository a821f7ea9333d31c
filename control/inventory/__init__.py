"""Hosts, fleet imports and observations of VMs."""
