# Every optional part at once.
image:
  repository: registry.example.com/mcp-era-gateway
imagePullSecrets:
  - name: registry
upstream:
  url: http://orders.tools.svc:8000/mcp
  era: legacy
config:
  timeouts:
    park: 30m
  limits:
    max_message_bytes: 67108864
  tracing:
    endpoint: http://collector.monitoring.svc:4318
    sample_ratio: 0.1
rules:
  inline:
    version: 1
    rules:
      - match: {tool: "delete_*"}
        hide: true
valkey:
  enabled: true
drain:
  answers: 0
  grace: 300
autoscaling:
  enabled: true
podDisruptionBudget:
  enabled: true
  maxUnavailable: 25%
ingress:
  enabled: true
  host: mcp.example.com
  className: nginx
  tlsSecret: mcp-example-com
networkPolicy:
  enabled: true
  clients:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: ingress
  monitoring:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  egress:
    - to:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: [tools, monitoring]}
serviceMonitor:
  enabled: true
  labels:
    release: prometheus
prometheusRule:
  enabled: true
dashboard:
  enabled: true
probes:
  readiness:
    periodSeconds: 2
podLabels:
  team: tools
tolerations:
  - {key: tools, operator: Exists}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        team: tools
