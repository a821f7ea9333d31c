"""One module per dashboard section. `api.dashboard.urls` lists their routes."""
