"""Stored migration plans: proposal, approval, revalidation and execution."""
