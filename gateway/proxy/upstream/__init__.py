"""The side that talks to servers. It knows nothing of how clients are served."""
