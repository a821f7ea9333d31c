"""Operators that improve an assignment, and the loop that drives them."""
