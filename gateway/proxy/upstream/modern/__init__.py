"""Modern servers: the envelope, mirrored headers and input rounds."""
