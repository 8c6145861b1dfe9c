# Nothing is generated, as Argo CD needs. Create the Secret `gateway` and the ConfigMap `gateway-rules` first.
upstream:
  url: http://orders.tools.svc:8000/mcp
replicaCount: 2
stateKeys:
  existingSecret: gateway
store:
  url: redis://redis.data.svc:6379/2
  existingSecret: gateway
  passwordKey: redis-password
rules:
  existingConfigMap: gateway-rules
config:
  auth:
    keys:
      agent:
        file: /run/api-keys/agent
extraVolumes:
  - name: api-keys
    secret:
      secretName: gateway
      items:
        - {key: agent-key, path: agent}
extraVolumeMounts:
  - {name: api-keys, mountPath: /run/api-keys, readOnly: true}
