"""The audit log: one line for each decision on a question that is meant for a person."""
