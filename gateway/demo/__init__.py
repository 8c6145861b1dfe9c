"""The `demo` command: a legacy server, the real gateway and a modern client, with their messages on show."""
