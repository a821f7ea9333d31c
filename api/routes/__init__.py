"""One module per API area. Each defines a `router`, which `api.app` lists."""
