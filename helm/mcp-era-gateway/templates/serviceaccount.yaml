{{- if and .Values.serviceAccount.create (not .Values.embedded) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mcp-era-gateway.serviceAccountName" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mcp-era-gateway.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
