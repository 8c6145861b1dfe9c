"""The recording: its format, and how it is redacted, written and read."""
