"""Status and configuration checks of the OpenStack integration."""
