# If the replica that holds one of these calls dies, another may run it again with the earlier answers.
version: 1
rules:
  - match: {tool: ["get_*", search]}
    replayable: true
