"""Readers and writers of fleet files, traces and inventory exports."""
