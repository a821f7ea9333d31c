"""The service's logic, in layers that import-linter checks: see pyproject.toml."""
