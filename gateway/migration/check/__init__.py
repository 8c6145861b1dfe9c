"""What would break for a client of another revision."""
