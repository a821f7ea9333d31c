"""The planner that chooses hosts for a batch of VMs."""
