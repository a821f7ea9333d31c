"""Place virtual machines so that strangers never share a CPU core."""

__version__ = "0.1.0"
