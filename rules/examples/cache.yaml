# A legacy server gives no cache hints, so modern clients would ask again each time.
version: 1
rules:
  - match: {list: [tools, prompts]}
    ttlMs: 300000
  # Only for what is the same for every caller.
  - match: {resource: "docs://*"}
    ttlMs: 3600000
    cacheScope: public
