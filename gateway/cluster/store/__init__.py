"""The store that replicas share, and the leases, queues and sealed records in it."""
