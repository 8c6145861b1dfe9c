"""Tasks across the eras."""
