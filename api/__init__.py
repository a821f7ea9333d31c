"""The HTTP layer: routes, authentication, schemas and the dashboard."""
