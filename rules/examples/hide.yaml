# Keeps destructive tools, a prompt and a folder away from every client.
version: 1
rules:
  - id: no-destruction
    match: {tool: ["delete_*", drop_database]}
    hide: true
  - match: {prompt: "debug_*"}
    hide: true
  - match: {resource: "file:///srv/secrets/*"}
    hide: true
