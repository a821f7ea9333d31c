"""N+1 and N+k: whether the VMs of failed hosts can restart on the remaining hosts."""
