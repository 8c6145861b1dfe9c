apiVersion: v2
name: mcp-era-gateway
description: Lets any MCP client talk to any MCP server, as a gateway in front of a Service or as a sidecar
type: application
version: 0.3.0
appVersion: "0.3.0"
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [mcp, model-context-protocol, proxy, gateway, sidecar]
