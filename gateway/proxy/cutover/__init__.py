"""The servers of one route: the main one, a candidate, and those that a reload has replaced."""
