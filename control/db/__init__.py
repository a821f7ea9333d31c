"""Database connections, schema migration and table definitions."""
