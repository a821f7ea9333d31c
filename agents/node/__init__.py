"""The agent on each hypervisor: it assigns and verifies VMs' core-scheduling cookies."""
