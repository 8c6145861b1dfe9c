apiVersion: v2
name: orders
description: An example of a server's own chart that adds the gateway to its pod
version: 0.1.0
dependencies:
  - name: mcp-era-gateway
    version: "*"
    repository: file://../../helm/mcp-era-gateway
