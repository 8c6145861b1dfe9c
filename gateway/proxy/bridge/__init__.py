"""The middle: the only layer that knows both the client's revision and the server's."""
