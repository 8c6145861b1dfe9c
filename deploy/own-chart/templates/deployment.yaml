{{- $gateway := index .Subcharts "mcp-era-gateway" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      app: {{ .Release.Name }}
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        {{- include "mcp-era-gateway.selectorLabels" $gateway | nindent 8 }}
      annotations:
        {{- include "mcp-era-gateway.podAnnotations" $gateway | nindent 8 }}
    spec:
      {{- include "mcp-era-gateway.podSettings" $gateway | nindent 6 }}
      initContainers:
        {{- include "mcp-era-gateway.sidecar" $gateway | nindent 8 }}
      containers:
        - name: server
          image: {{ .Values.image }}
          lifecycle:
            {{- include "mcp-era-gateway.serverLifecycle" $gateway | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        {{- include "mcp-era-gateway.volumes" $gateway | nindent 8 }}
