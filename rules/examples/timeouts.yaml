# An approval may wait for a working day, and a search that says nothing for half a minute is stuck.
version: 1
rules:
  - match: {tool: deploy}
    timeouts: {park: 8h}
  - match: {tool: search}
    timeouts: {silence: 30s}
