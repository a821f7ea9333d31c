"""Heuristics that construct a packing for a batch of VMs."""
