"""Gets OAuth tokens for a server: by a person's sign-in, by client credentials, or by token exchange."""
