{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mcp-era-gateway.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule with no peers would admit everyone, so an empty list makes no rule. */}}
  {{- if or $policy.clients $policy.monitoring }}
  ingress:
    {{- with $policy.clients }}
    - ports:
        - port: {{ $.Values.listen.port }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- with $policy.monitoring }}
    - ports:
        - port: {{ $.Values.listen.adminPort }}
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- end }}
  {{- if $policy.egress }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    {{- if .Values.valkey.enabled }}
    - ports:
        - port: 6379
      to:
        - podSelector:
            matchLabels:
              {{- include "mcp-era-gateway.valkeySelectorLabels" . | nindent 14 }}
    {{- end }}
    {{- toYaml $policy.egress | nindent 4 }}
  {{- end }}
{{- if .Values.valkey.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "-valkey") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mcp-era-gateway.valkeySelectorLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels:
              {{- include "mcp-era-gateway.selectorLabels" . | nindent 14 }}
{{- end }}
{{- end }}
