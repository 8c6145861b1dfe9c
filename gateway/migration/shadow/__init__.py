"""Copies live calls to a route's candidate server, and compares the two."""
