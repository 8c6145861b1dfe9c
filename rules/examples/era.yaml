# For a server of both eras whose tools each work in only one.
version: 1
rules:
  # These call ctx.elicit, which mcp 2.x and FastMCP 4 can do only in the legacy era.
  - match: {tool: [deploy, "delete_*"]}
    era: legacy

  # This one has been ported, and returns input_required.
  - match: {tool: refund}
    era: modern
