"""A read-only view of the running gateway."""
