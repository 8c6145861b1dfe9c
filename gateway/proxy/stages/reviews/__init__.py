"""Gets a server's question to a person when the client cannot show it. `service.py` is the way in."""
