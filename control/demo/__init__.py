"""A simulated cloud for `corepair demo`. Nothing here runs in a production service."""
