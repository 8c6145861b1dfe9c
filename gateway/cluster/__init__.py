"""Several replicas behind any load balancer, joined by a store."""
