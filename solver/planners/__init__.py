"""One planner per goal, each an ordered list of stages."""
