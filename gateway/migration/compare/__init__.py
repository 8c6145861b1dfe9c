"""`compare`: makes a recording from the old server's schemas, and replays it on the new server."""
