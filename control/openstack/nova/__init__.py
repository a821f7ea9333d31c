"""The client, response records and read-only queries of the Nova and Placement APIs."""
