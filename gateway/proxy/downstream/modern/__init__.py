"""Modern clients: the envelope, parked calls and `requestState`."""
