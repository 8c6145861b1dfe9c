# Two replicas behind round-robin nginx, sharing a Valkey, at http://127.0.0.1:8080/mcp.
# Export UPSTREAM_URL and STATE_KEYS, and keep STATE_KEYS for the next start:
#   docker compose --file deploy/compose.yaml up --build
name: mcp-era-gateway

x-gateway: &gateway
  build: ..
  environment:
    MCP_GATEWAY_UPSTREAM: ${UPSTREAM_URL:?set it to the address of your MCP server}
    MCP_GATEWAY_STATE_KEYS: ${STATE_KEYS:?make one with openssl rand -base64 32}
    MCP_GATEWAY_STORE: redis://valkey:6379/0
    # Off loopback the gateway takes any Host. This keeps web pages out, since the port is published on yours.
    MCP_GATEWAY_HTTP__ALLOWED_HOSTS: localhost
  extra_hosts:
    - host.docker.internal:host-gateway
  networks: [default, store]
  depends_on: [valkey]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Longer than timeouts.park and drain.grace together, so that a drain can wait for an answer.
  stop_grace_period: 635s
  restart: unless-stopped

services:
  gateway-1: *gateway
  gateway-2: *gateway

  valkey:
    image: valkey/valkey:8.1-alpine
    command: [valkey-server, --save, "", --appendonly, "no"]
    networks: [store]
    restart: unless-stopped

  nginx:
    image: nginx:stable-alpine
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      gateway-1: {condition: service_healthy, restart: true}
      gateway-2: {condition: service_healthy, restart: true}
    restart: unless-stopped

networks:
  store:
    internal: true
