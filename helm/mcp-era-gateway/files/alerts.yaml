# Prometheus rules for the jobs whose names hold "mcp-era-gateway". The chart narrows them to one release.
# A counter's first sample is already 1, which increase() misses, so the alerts on single events also look for new series.
groups:
  - name: mcp-era-gateway
    rules:
      - record: route_revision:mcp_gateway_calls:rate5m
        expr: sum by (namespace, job, route, client_revision) (rate(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*"}[5m]))

      - alert: McpGatewayDown
        expr: up{job=~".*mcp-era-gateway.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer on its admin port."
          description: Check the pod's events and its log.

      - alert: McpGatewayStoreDown
        expr: mcp_gateway_store_up{job=~".*mcp-era-gateway.*"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store."
          description: Plain calls go on, but answers that land on another replica fail.

      - alert: McpGatewayUpstreamDown
        expr: min by (namespace, job, route) (mcp_gateway_upstream_up{job=~".*mcp-era-gateway.*"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The server of route {{ $labels.route }} is down."
          description: A replica gets no answer from it, or cannot start its program. `validate --live` names the cause.

      - alert: McpGatewayReloadRejected
        expr: max by (namespace, job, file) (mcp_gateway_reload_rejected{job=~".*mcp-era-gateway.*"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The last change to the {{ $labels.file }} file was rejected, and is not in force."
          description: See `config_rejected` or `rules_rejected` in the log. Correct the file before a replica restarts with it.

      - alert: McpGatewayUpstreamFailing
        expr: |
          sum by (namespace, job, route) (rate(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*",
            outcome=~"upstream_unreachable|upstream_refused|handshake_refused|startup_timeout|malformed_response"}[5m]))
          / sum by (namespace, job, route) (rate(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*"}[5m]))
          > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Over 5% of the calls of route {{ $labels.route }} get no usable reply from the server."
          description: The `error` field of the call log names the cause.

      - alert: McpGatewayUnknownOutcomes
        expr: |
          sum by (namespace, job, route) (
            (mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="outcome_unknown"}
              unless mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="outcome_unknown"} offset 15m)
            or increase(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="outcome_unknown"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "Calls of route {{ $labels.route }} ended with an unknown outcome."
          description: The server may have acted. Find them in the call log, and check before anyone repeats them.

      - alert: McpGatewayInternalErrors
        expr: |
          sum by (namespace, job, route) (
            (mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="internal_error"}
              unless mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="internal_error"} offset 15m)
            or increase(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="internal_error"}[15m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: "The gateway hit an internal error on route {{ $labels.route }}."
          description: The log has the traceback, under the event `internal_error`.

      - alert: McpGatewayAtLimit
        expr: |
          sum by (namespace, job, route, outcome) (
            rate(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome=~"session_cap|.*_limit"}[5m])
          ) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Route {{ $labels.route }} keeps refusing calls with {{ $labels.outcome }}."
          description: The `error` field of the call log names the setting to raise.

      - alert: McpGatewayQuestionsExpiring
        expr: |
          sum by (namespace, job, route) (increase(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", outcome="expired"}[1h]))
          > 10
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Over 10 calls an hour on route {{ $labels.route }} expire before anyone answers."
          description: Raise timeouts.park, or find the client that does not show its questions.

      - alert: McpGatewayStateRejected
        expr: |
          sum by (namespace, job, route) (
            rate(mcp_gateway_rejected_state_total{job=~".*mcp-era-gateway.*", reason=~"tampered|foreign"}[5m])
          ) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Route {{ $labels.route }} keeps getting requestState that it cannot open."
          description: Check that all replicas have the same state keys.

      - alert: McpGatewayFileDescriptors
        expr: process_open_fds{job=~".*mcp-era-gateway.*"} / process_max_fds{job=~".*mcp-era-gateway.*"} > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} uses over 80% of its file descriptors."
          description: Add replicas, or raise the limit. A parked call holds up to two.

      - alert: McpGatewayLegacyClients
        expr: |
          sum by (namespace, job, route, client_revision) (
            increase(mcp_gateway_calls_total{job=~".*mcp-era-gateway.*", client_era="legacy", server_era="modern"}[1d])
          ) > 0
        labels:
          severity: info
        annotations:
          summary: "Clients still speak {{ $labels.client_revision }} to the modern server of route {{ $labels.route }}."
          description: They need the gateway. The `client` field of the call log names them.
