# Gives every tool a prefix, and one tool a better name. The last rule that matches wins.
version: 1
rules:
  - match: {tool: "*"}
    rename: "github_*"
  - match: {tool: srch}
    rename: search
