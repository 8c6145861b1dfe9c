"""The side that serves clients. It knows nothing of the server's era."""
