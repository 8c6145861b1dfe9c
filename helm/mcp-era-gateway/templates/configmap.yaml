apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "") | nindent 2 }}
data:
  gateway.yaml: |
    {{- include "mcp-era-gateway.config" . | nindent 4 }}
{{- with .Values.rules.inline }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mcp-era-gateway.metadata" (list $ "-rules") | nindent 2 }}
data:
  {{- /* Text from --set-file keeps its order and its comments. */}}
  {{- dict $.Values.rules.key (kindIs "string" . | ternary . (toYaml .)) | toYaml | nindent 2 }}
{{- end }}
