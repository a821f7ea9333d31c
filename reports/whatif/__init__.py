"""What-if queries, and the tables, text and charts for the results of `solver.analysis`."""
