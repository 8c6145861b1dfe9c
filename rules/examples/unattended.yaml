# A question that the client cannot show is declined. The nightly jobs are never asked.
version: 1
rules:
  - decline: if_unsupported
  - match: {client: "nightly-*"}
    decline: always
