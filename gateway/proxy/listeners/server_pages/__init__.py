"""A server's own web pages, such as those of its sign-in, proxied as plain HTTP."""
