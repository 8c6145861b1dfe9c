# Several pods of a server that keeps sessions, with no sticky routing.
server:
  image: registry.example.com/orders:1.4
replicaCount: 3
valkey:
  enabled: true
podDisruptionBudget:
  enabled: true
networkPolicy:
  enabled: true
