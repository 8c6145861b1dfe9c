"""Sends recorded calls to a server, and compares what it does."""
