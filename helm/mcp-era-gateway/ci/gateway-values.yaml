# The least that a gateway needs.
upstream:
  url: http://orders.tools.svc:8000/mcp
