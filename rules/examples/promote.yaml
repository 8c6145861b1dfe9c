# For a modern client with the tasks extension, a deployment that lasts five seconds becomes a task,
# so its approval can take hours with no request held open.
version: 1
rules:
  - match: {tool: deploy}
    promote_after: 5s
    timeouts: {park: 8h}
