"""Legacy clients: sessions, real requests and streams that can be resumed."""
