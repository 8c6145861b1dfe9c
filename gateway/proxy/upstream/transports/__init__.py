"""How messages reach a server: Streamable HTTP, HTTP+SSE and stdio."""
