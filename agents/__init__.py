"""The node agent, the Nova plugin and their API client. Needs only requests as a dependency."""
