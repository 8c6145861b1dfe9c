"""Follows a task that a server runs, and turns it into an ordinary outcome for a client of another revision."""
