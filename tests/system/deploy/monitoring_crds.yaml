# Stand-ins for the Prometheus Operator's two kinds, with only the fields that the chart uses.
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: servicemonitors.monitoring.coreos.com}
  spec:
    group: monitoring.coreos.com
    scope: Namespaced
    names: {kind: ServiceMonitor, plural: servicemonitors}
    versions:
      - name: v1
        served: true
        storage: true
        schema:
          openAPIV3Schema:
            type: object
            properties:
              spec:
                type: object
                required: [selector, endpoints]
                properties:
                  jobLabel: &string {type: string}
                  selector:
                    type: object
                    properties:
                      matchLabels: &strings {type: object, additionalProperties: *string}
                  endpoints:
                    type: array
                    items:
                      type: object
                      properties: {port: *string, path: *string, interval: *string}
- apiVersion: apiextensions.k8s.io/v1
  kind: CustomResourceDefinition
  metadata: {name: prometheusrules.monitoring.coreos.com}
  spec:
    group: monitoring.coreos.com
    scope: Namespaced
    names: {kind: PrometheusRule, plural: prometheusrules}
    versions:
      - name: v1
        served: true
        storage: true
        schema:
          openAPIV3Schema:
            type: object
            properties:
              spec:
                type: object
                properties:
                  groups:
                    type: array
                    items:
                      type: object
                      required: [name]
                      properties:
                        name: *string
                        rules:
                          type: array
                          items:
                            type: object
                            required: [expr]
                            properties:
                              alert: *string
                              record: *string
                              expr: *string
                              for: *string
                              labels: *strings
                              annotations: *strings
