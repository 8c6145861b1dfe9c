# Needs credentials that the gateway verifies: auth.mode jwt or keys. Scopes add up across rules.
version: 1
rules:
  - match: {tool: [deploy, rollback]}
    scopes: [deploy:write]
  - match: {tool: rollback}
    scopes: [admin]
