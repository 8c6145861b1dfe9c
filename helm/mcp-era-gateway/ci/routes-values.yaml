# Several servers behind one gateway, at /orders/mcp and /billing/mcp, in an IPv6 cluster.
config:
  routes:
    orders:
      upstream: http://orders.tools.svc:8000/mcp
    billing:
      upstream: http://billing.tools.svc:8000/mcp
listen:
  host: "::"
env:
  - name: MCP_GATEWAY_SESSIONS__MAX_TOTAL
    value: "500"
