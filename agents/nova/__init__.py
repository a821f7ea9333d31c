"""The filter and weigher that run inside nova-scheduler, and their protocol."""
