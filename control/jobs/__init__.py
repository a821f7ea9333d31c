"""Long-running jobs, stored as database rows that workers lease, and periodic tasks."""
