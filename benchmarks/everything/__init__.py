"""Times every command, route and dashboard page, on fleets of several sizes."""
