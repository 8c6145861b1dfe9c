{{- if not .Values.stateKeys.existingSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "") | nindent 2 }}
data:
  {{ .Values.stateKeys.key | quote }}: {{ include "mcp-era-gateway.keptSecret" (list . "" .Values.stateKeys.key (randBytes 32)) | quote }}
{{- end }}
