"""Logs and metrics. Neither ever holds credentials, answers or `requestState`."""
