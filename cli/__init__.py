"""The `corepair` command line interface."""
