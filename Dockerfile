# Any Debian image with Python 3.11 or later will do.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
RUN python3 -m venv --without-pip /opt/gateway && python3 -m venv /opt/pip
# The pinned dependencies come first, so that a change to the source reuses their layer.
COPY requirements/extras.txt requirements.txt
RUN /opt/pip/bin/pip --python /opt/gateway/bin/python install --no-cache-dir --requirement requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY rules/gateway_rules rules/gateway_rules
COPY gateway gateway
RUN /opt/pip/bin/pip --python /opt/gateway/bin/python install --no-cache-dir --no-deps .

FROM ${BASE}
LABEL org.opencontainers.image.title="mcp-era-gateway" \
      org.opencontainers.image.description="Lets any MCP client talk to any MCP server, whatever revision each speaks" \
      org.opencontainers.image.licenses="Apache-2.0"
# As process 1, tini passes signals on and reaps the orphans of stdio servers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /tmp --no-create-home --no-log-init gateway
COPY --from=build /opt/gateway /opt/gateway
# Only the command goes on PATH: a stdio server's `python3` must not be the gateway's own.
RUN ln -s /opt/gateway/bin/mcp-era-gateway /usr/local/bin/
ENV MCP_GATEWAY_LISTEN=0.0.0.0:8080 \
    MCP_GATEWAY_ADMIN_LISTEN=0.0.0.0:9464
WORKDIR /tmp
USER 65532:65532
EXPOSE 8080 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s \
    CMD ["python3", "-c", "import http.client, os; admin = http.client.HTTPConnection('127.0.0.1', int(os.environ['MCP_GATEWAY_ADMIN_LISTEN'].rpartition(':')[2])); admin.request('GET', '/healthz'); raise SystemExit(admin.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "mcp-era-gateway"]
CMD ["serve"]
