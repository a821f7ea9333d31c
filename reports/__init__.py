"""Core maps, tables, charts and HTML, for the command and the dashboard alike."""
