image: registry.example.com/orders:1.4
replicas: 2

mcp-era-gateway:
  embedded: true
  server:
    port: 8000
  # More than one replica needs a store, and the gateway's chart cannot see `replicas` to check that.
  valkey:
    enabled: true
