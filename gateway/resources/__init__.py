"""What all routes of a process compete for: memory and file descriptors."""
