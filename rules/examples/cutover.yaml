# Moves a route to its `candidate` server in steps. To roll back, end the list with `- candidate: false`.
version: 1
rules:
  # Calls of read-only tools also go to the candidate, and the results are compared.
  - shadow: read_only

  # A quarter of all conversations. They stay with the candidate when the share is raised.
  - candidate: 25%

  # One tool, for everybody.
  - match: {tool: get_invoice}
    candidate: true
