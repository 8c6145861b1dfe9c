{{- /* Mistakes that span several values, so that the schema could not name them well. Renders nothing. */}}
{{- $values := .Values }}
{{- $config := include "mcp-era-gateway.config" . | fromYaml }}
{{- $variables := list }}
{{- range $values.env }}{{ $variables = append $variables .name }}{{ end }}

{{- if not (or $config.upstream $config.routes $config.mcpServers (has "MCP_GATEWAY_UPSTREAM" $variables)) }}
{{- fail "There is no server to serve. Set upstream.url for a gateway in front of a Service, or server.image for a sidecar." }}
{{- end }}
{{- if and (not $values.reloadConfig) (gt (toYaml $config | len) 250000) }}
{{- fail "config is larger than the 256 KiB that a pod can carry. Set reloadConfig=true, which keeps it in a ConfigMap." }}
{{- end }}
{{- if and $values.server.image (or $values.upstream.url $values.embedded) }}
{{- fail "server.image runs the server in the chart's own pod, so it excludes upstream.url and embedded. Keep one." }}
{{- end }}

{{- $replicas := $values.autoscaling.enabled | ternary $values.autoscaling.maxReplicas $values.replicaCount }}
{{- $store := kindIs "map" $config.store | ternary $config.store (dict "url" $config.store) }}
{{- if and (gt (int $replicas) 1) (not (or $store.url (has "MCP_GATEWAY_STORE" $variables))) }}
{{- fail "More than one replica needs a store, because an answer may reach a replica that does not hold its call. Set valkey.enabled=true or store.url." }}
{{- end }}
{{- if and $values.valkey.enabled $values.store.url }}
{{- fail "Set valkey.enabled or store.url, not both." }}
{{- end }}
{{- if regexMatch "://[^/@]*:[^/]*@" (default "" $store.url) }}
{{- fail "store.url holds a password, which anyone who can list pods could read. Put it in a Secret, and set store.existingSecret." }}
{{- end }}

{{- if and $values.autoscaling.enabled $values.embedded }}
{{- fail "With embedded, the Deployment is your chart's, and so is its autoscaler. Unset autoscaling.enabled." }}
{{- end }}
{{- if $values.autoscaling.enabled }}
{{- $sized := dict "resources" $values.resources }}
{{- if $values.server.image }}{{ $_ := set $sized "server.container.resources" (default dict $values.server.container).resources }}{{ end }}
{{- range $name, $resources := $sized }}
{{- if not (or (($resources).requests).cpu (($resources).limits).cpu) }}
{{- fail (printf "The autoscaler acts only if every container has a processor request. Set %s.requests.cpu." $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- $ports := list (int $values.listen.port) (int $values.listen.adminPort) }}
{{- if or $values.server.image $values.embedded }}{{ $ports = append $ports (int $values.server.port) }}{{ end }}
{{- if ne (len $ports) (len (uniq $ports)) }}
{{- fail "listen.port, listen.adminPort and server.port share one pod, so they must differ. Move listen.port." }}
{{- end }}
{{- if and $values.rules.inline $values.rules.existingConfigMap }}
{{- fail "Set rules.inline or rules.existingConfigMap, not both." }}
{{- end }}
{{- if and $values.ingress.enabled (not $values.ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- if and (default dict $values.review).access (not (regexMatch "^(https://|http://(localhost|127[.]0[.]0[.]1)([:/]|$))" (default "" $config.public_url))) }}
{{- fail "review.access needs an https:// address at which people open the review page. Set publicUrl, or ingress.tlsSecret." }}
{{- end }}
{{- range $setting, $value := dict "listen" "listen" "admin_listen" "listen.adminPort" "drain" "drain" "state_keys" "stateKeys.existingSecret" }}
{{- if hasKey (default dict $values.config) $setting }}
{{- fail (printf "The chart has to know about config.%s. Set the value %s instead." $setting $value) }}
{{- end }}
{{- end }}
