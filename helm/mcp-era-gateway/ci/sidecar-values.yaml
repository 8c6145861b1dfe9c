# The gateway beside a server, in one pod.
server:
  image: registry.example.com/orders:1.4
  port: 3000
  container:
    args: [--host, 127.0.0.1, --port, "3000"]
    securityContext:
      runAsUser: 1000
