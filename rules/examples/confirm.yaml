# A person confirms every destructive tool before it runs.
version: 1
rules:
  # A tool counts as destructive unless it has `readOnlyHint: true` or `destructiveHint: false`.
  - id: destructive
    match: {destructiveHint: true}
    confirm: true

  - id: deployments
    match: {tool: deploy}
    confirm: "Deploy {service}?"

  # This one has no annotations, and is known to be harmless.
  - match: {tool: search}
    confirm: false
