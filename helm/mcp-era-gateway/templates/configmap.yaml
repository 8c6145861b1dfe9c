{{- if .Values.reloadConfig }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-era-gateway.metadata" (list . (include "mcp-era-gateway.configSuffix" .)) | nindent 2 }}
data:
  gateway.yaml: |
    {{- include "mcp-era-gateway.config" . | nindent 4 }}
{{- end }}
{{- if .Values.rules.inline }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-era-gateway.metadata" (list . (include "mcp-era-gateway.rulesSuffix" .)) | nindent 2 }}
data:
  {{- dict .Values.rules.key (include "mcp-era-gateway.rules" .) | toYaml | nindent 2 }}
{{- end }}
