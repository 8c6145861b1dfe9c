"""Legacy servers: sessions, leases and real requests."""
