# Unit tests for `promtool test rules`. Each alert fires in one case, and stays quiet in the first.
rule_files: [../../../helm/mcp-era-gateway/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a healthy gateway, with old troubles and a neighbour that is down
    interval: 1m
    input_series:
      - {series: 'up{job="mcp-era-gateway"}', values: 1x20 0x2 1x40}
      - {series: 'up{job="other"}', values: 0x60}
      - {series: 'mcp_gateway_store_up{job="mcp-era-gateway"}', values: 1x60}
      - {series: 'mcp_gateway_upstream_up{job="mcp-era-gateway", route="a"}', values: 1x19 0x3 1x40}
      - {series: 'mcp_gateway_reload_rejected{job="mcp-era-gateway", file="config"}', values: 0x19 1x3 0x40}
      - {series: 'process_open_fds{job="mcp-era-gateway"}', values: 700x60}
      - {series: 'process_max_fds{job="mcp-era-gateway"}', values: 1000x60}
      - series: mcp_gateway_calls_total{job="mcp-era-gateway", outcome="ok", client_era="legacy", server_era="legacy"}
        values: 0+100x60
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="tool_error"}', values: 0+50x60}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="upstream_unreachable"}', values: 0+2x60}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="outcome_unknown"}', values: 3x60}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="internal_error"}', values: 1x60}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="session_cap"}', values: 0x20 5x40}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", outcome="expired"}', values: 0+0.1x60}
      - {series: 'mcp_gateway_rejected_state_total{job="mcp-era-gateway", reason="spent"}', values: 0+5x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 23m, exp_samples: []}
      - {expr: ALERTS, eval_time: 60m, exp_samples: []}

  - name: a replica in trouble
    interval: 1m
    input_series:
      - {series: 'up{job="mcp-era-gateway", instance="a"}', values: 0x10}
      - {series: 'mcp_gateway_store_up{job="mcp-era-gateway", instance="b"}', values: 0x10}
      - {series: 'process_open_fds{job="mcp-era-gateway", instance="c"}', values: 900x10}
      - {series: 'process_max_fds{job="mcp-era-gateway", instance="c"}', values: 1000x10}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="McpGatewayDown", instance="a"}', value: 1}
          - {labels: '{alertname="McpGatewayStoreDown", instance="b"}', value: 1}
          - {labels: '{alertname="McpGatewayFileDescriptors", instance="c"}', value: 1}

  - name: a server that is down and a file that stays rejected, with no traffic
    interval: 1m
    input_series:
      - {series: 'mcp_gateway_upstream_up{job="mcp-era-gateway", instance="a", route="cut-off"}', values: 0x60}
      - {series: 'mcp_gateway_upstream_up{job="mcp-era-gateway", instance="b", route="cut-off"}', values: 1x60}
      - {series: 'mcp_gateway_upstream_up{job="mcp-era-gateway", instance="a", route="fine"}', values: 1x60}
      - {series: 'mcp_gateway_reload_rejected{job="mcp-era-gateway", instance="a", file="rules"}', values: 1x60}
      - {series: 'mcp_gateway_reload_rejected{job="mcp-era-gateway", instance="a", file="config"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname, route, file) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="McpGatewayUpstreamDown", route="cut-off"}', value: 1}
          - {labels: '{alertname="McpGatewayReloadRejected", file="rules"}', value: 1}

  - name: routes in lasting trouble
    interval: 1m
    input_series:
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="a", outcome="ok"}', values: 0+90x40}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="a", outcome="upstream_refused"}', values: 0+10x40}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="b", outcome="parked_limit"}', values: 0+1x40}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="c", outcome="expired"}', values: 0+1x40}
      - {series: 'mcp_gateway_rejected_state_total{job="mcp-era-gateway", route="d", reason="foreign"}', values: 0+1x40}
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="McpGatewayUpstreamFailing", route="a"}', value: 1}
          - {labels: '{alertname="McpGatewayAtLimit", route="b"}', value: 1}
          - {labels: '{alertname="McpGatewayQuestionsExpiring", route="c"}', value: 1}
          - {labels: '{alertname="McpGatewayStateRejected", route="d"}', value: 1}

  - name: one event is enough, also when it is a counter's first
    interval: 1m
    input_series:
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="new", outcome="outcome_unknown"}', values: _x20 1x30}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="old", outcome="outcome_unknown"}', values: 4x20 5x30}
      - {series: 'mcp_gateway_calls_total{job="mcp-era-gateway", route="new", outcome="internal_error"}', values: _x20 1x30}
    promql_expr_test:
      - expr: count by (alertname, route) (ALERTS{alertstate="firing"})
        eval_time: 22m
        exp_samples:
          - {labels: '{alertname="McpGatewayUnknownOutcomes", route="new"}', value: 1}
          - {labels: '{alertname="McpGatewayUnknownOutcomes", route="old"}', value: 1}
          - {labels: '{alertname="McpGatewayInternalErrors", route="new"}', value: 1}
      - {expr: ALERTS, eval_time: 45m, exp_samples: []}

  - name: who still speaks which revision
    interval: 1m
    input_series:
      - series: mcp_gateway_calls_total{job="mcp-era-gateway", route="a", client_era="legacy", server_era="modern", client_revision="2025-03-26"}
        values: 0+60x10
      - series: mcp_gateway_calls_total{job="mcp-era-gateway", route="a", client_era="modern", server_era="modern", client_revision="2026-07-28"}
        values: 0+120x10
    promql_expr_test:
      - expr: sum by (client_revision) (route_revision:mcp_gateway_calls:rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{client_revision="2025-03-26"}', value: 1}
          - {labels: '{client_revision="2026-07-28"}', value: 2}
    alert_rule_test:
      - alertname: McpGatewayLegacyClients
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: mcp-era-gateway, route: a, client_revision: "2025-03-26", severity: info}
            exp_annotations:
              summary: Clients still speak 2025-03-26 to the modern server of route a.
              description: They need the gateway. The `client` field of the call log names them.
