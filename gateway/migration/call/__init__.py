"""Answers for the questions of a single call, from a person or a file."""
