apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "mcp-era-gateway.selectorLabels" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: {{ .Values.listen.port }}
---
{{- /* A Service of its own, so that a LoadBalancer never exposes the admin port. */}}
apiVersion: v1
kind: Service
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "-admin" (dict "mcp-era-gateway/admin" (include "mcp-era-gateway.fullname" .))) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "mcp-era-gateway.selectorLabels" . | nindent 4 }}
  ports:
    - name: http-admin
      port: {{ .Values.listen.adminPort }}
      targetPort: {{ .Values.listen.adminPort }}
