"""Migration testing: check, record, replay and their reports."""
