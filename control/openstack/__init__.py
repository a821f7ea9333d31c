"""OpenStack integration: Nova and Placement clients, scheduling, sync and plan execution."""
