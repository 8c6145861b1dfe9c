"""What calls compete for: memory, file descriptors and places in flight."""
