"""Host selection, claims, migrations and the expiry of holds."""
