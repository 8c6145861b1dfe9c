"""Shows traffic to an operator without its secrets. It is loaded only when needed."""
