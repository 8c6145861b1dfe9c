"""Who is calling, and what of their credentials crosses to the server."""
