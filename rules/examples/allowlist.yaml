# Shows only the tools that read. A tool that the server gains later stays hidden.
version: 1
rules:
  - match: {tool: "*"}
    hide: true
  - match: {tool: ["get_*", search]}
    hide: false
