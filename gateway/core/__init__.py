"""What every layer shares: calls and outcomes, the wire format, time, background tasks and the log."""
