{{- define "mcp-era-gateway.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* 56 characters leave room for "-valkey" in a Service's name. */}}
{{- define "mcp-era-gateway.fullname" -}}
{{- $name := include "mcp-era-gateway.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- default $joined .Values.fullnameOverride | trunc 56 | trimSuffix "-" }}
{{- end }}

{{/* Marks the pods that run the gateway. A key of its own cannot clash with a parent chart's labels. */}}
{{- define "mcp-era-gateway.selectorLabels" -}}
mcp-era-gateway/gateway: {{ include "mcp-era-gateway.fullname" . | quote }}
{{- end }}

{{- define "mcp-era-gateway.valkeySelectorLabels" -}}
mcp-era-gateway/store: {{ include "mcp-era-gateway.fullname" . | quote }}
{{- end }}

{{- define "mcp-era-gateway.labels" -}}
app.kubernetes.io/name: {{ include "mcp-era-gateway.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end }}

{{/* Takes (list CONTEXT NAME-SUFFIX), and optionally more labels. */}}
{{- define "mcp-era-gateway.metadata" -}}
{{- $root := first . -}}
name: {{ printf "%s%s" (include "mcp-era-gateway.fullname" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- $labels := include "mcp-era-gateway.labels" $root | fromYaml }}
  {{- if gt (len .) 2 }}{{ $labels = mergeOverwrite $labels (default dict (last .)) }}{{ end }}
  {{- toYaml $labels | nindent 2 }}
{{- end }}

{{- define "mcp-era-gateway.serviceAccountName" -}}
{{- $fallback := .Values.serviceAccount.create | ternary (include "mcp-era-gateway.fullname" .) "default" }}
{{- default $fallback .Values.serviceAccount.name }}
{{- end }}

{{/* The Secret with the store's password, or nothing. */}}
{{- define "mcp-era-gateway.storeSecret" -}}
{{- if .Values.store.existingSecret }}
{{- .Values.store.existingSecret }}
{{- else if .Values.valkey.enabled }}
{{- include "mcp-era-gateway.fullname" . }}-valkey
{{- end }}
{{- end }}
