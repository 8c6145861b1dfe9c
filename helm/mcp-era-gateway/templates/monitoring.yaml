{{- $name := include "mcp-era-gateway.fullname" . }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  # The job is named by this label's value, which is the release's full name.
  jobLabel: mcp-era-gateway/admin
  selector:
    matchLabels:
      mcp-era-gateway/admin: {{ quote $name }}
  endpoints:
    - port: http-admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- /* Narrowed to this release, so that two releases do not raise each other's alerts. */}}
  {{- $own := printf "job=%q, namespace=%q" $name .Release.Namespace }}
  {{- .Files.Get "files/alerts.yaml" | replace `job=~".*mcp-era-gateway.*"` $own | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "-dashboard" .Values.dashboard.labels) | nindent 2 }}
data:
  mcp-era-gateway.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
