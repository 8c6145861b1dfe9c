{{- if not .Values.embedded }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mcp-era-gateway.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount }}
  {{- end }}
  {{- with .Values.strategy }}
  strategy:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "mcp-era-gateway.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector := include "mcp-era-gateway.selectorLabels" . | fromYaml }}
        {{- merge $selector (default dict .Values.podLabels) (include "mcp-era-gateway.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        {{- merge (include "mcp-era-gateway.podAnnotations" . | fromYaml) (default dict .Values.podAnnotations) | toYaml | nindent 8 }}
    spec:
      {{- include "mcp-era-gateway.podSettings" . | nindent 6 }}
      serviceAccountName: {{ include "mcp-era-gateway.serviceAccountName" . | quote }}
      automountServiceAccountToken: {{ .Values.serviceAccount.automountToken }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- if .Values.server.image }}
      initContainers:
        {{- include "mcp-era-gateway.sidecar" . | nindent 8 }}
      containers:
        {{- $server := dict "name" "server" "image" .Values.server.image }}
        {{- $_ := set $server "lifecycle" (include "mcp-era-gateway.serverLifecycle" . | fromYaml) }}
        {{- $server = mergeOverwrite $server (default dict .Values.server.container | deepCopy) }}
        {{- /* Its hook also runs after a failed probe, and would wait out the pod's grace period for a drain that never comes. */}}
        {{- range compact (list $server.livenessProbe $server.startupProbe) }}
        {{- $_ := merge . (dict "terminationGracePeriodSeconds" 5) }}
        {{- end }}
        {{- list $server | toYaml | nindent 8 }}
      {{- else }}
      containers:
        - {{ include "mcp-era-gateway.container" . | indent 10 | trim }}
      {{- end }}
      volumes:
        {{- include "mcp-era-gateway.volumes" . | nindent 8 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
