"""Takes each request to the replica that must serve it."""
