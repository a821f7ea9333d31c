"""Authentication: bearer tokens, Keystone tokens and dashboard sessions."""
