"""Gets OAuth tokens for a server: by a person's sign-in, or by one of the grants that need no person."""
