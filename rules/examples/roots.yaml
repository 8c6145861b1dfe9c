# The server works in these folders, whatever roots the client has.
version: 1
rules:
  - roots:
      - /srv/docs
      - {uri: "file:///srv/data", name: Data}
