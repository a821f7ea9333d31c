"""The dashboard: server-rendered pages that call the API's route functions. No JavaScript."""
