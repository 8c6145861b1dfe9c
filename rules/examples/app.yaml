# Hosts with App elicitation show these tools' forms as an App. Other clients get the native form.
# For an App of your own, give an HTML file, relative to this one.
version: 1
rules:
  - match: {tool: [deploy, rollback]}
    app: builtin:approval
