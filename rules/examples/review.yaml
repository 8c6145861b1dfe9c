# With --review, these tools' questions go to the review page even if the client could show them itself.
version: 1
rules:
  - match: {tool: "delete_*"}
    review: always
