"""How clients reach the gateway: Streamable HTTP, HTTP+SSE and stdio."""
