"""Which of the gateway's own environment variables a child process gets."""

from collections.abc import Iterator, Mapping

from pydantic import BaseModel

from gateway.config.settings import VARIABLE_PREFIX, Settings

_BASICS = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE")
_AUTHORITIES = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_SYSTEM_CA", "DENO_CERT", "UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "AWS_CA_BUNDLE"),
)
_PACKAGE_SOURCES = ("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_CACHE_DIR", "XDG_CACHE_HOME")
# Programs read these in either case.
PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_NPM = tuple(f"NPM_CONFIG_{name}" for name in ("REGISTRY", "CAFILE", "PROXY", "HTTPS_PROXY", "NOPROXY", "CACHE"))

# What `uvx` and `npx` need to reach the network from behind a company's proxy. Other variables may be secrets.
INHERITED = (
    *_BASICS,
    *_AUTHORITIES,
    *_PACKAGE_SOURCES,
    *(spelling for name in (*PROXIES, *_NPM) for spelling in (name, name.lower())),
    "NODE_USE_ENV_PROXY",
)


def with_hosts_environment(settings: Settings, environment: Mapping[str, str]) -> Settings:
    """A host that starts the gateway in place of a server has set its variables for that server."""
    secrets = set(_secret_variables(settings))
    given = dict.fromkeys(name for name in environment if not name.startswith(VARIABLE_PREFIX) and name not in secrets)
    routes = dict(settings.routes)
    for name, route in settings.routes.items():
        for part, server in (("upstream", route.upstream), ("candidate", route.candidate)):
            if server is not None and server.command is not None:
                with_variables = server.model_copy(update={"env": given | server.env})
                routes[name] = routes[name].model_copy(update={part: with_variables})
    return settings.model_copy(update={"routes": routes})


def _secret_variables(value: object) -> Iterator[str]:
    """Every source of a secret names its variable in a member `env`."""
    if isinstance(value, BaseModel):
        if isinstance(variable := getattr(value, "env", None), str):
            yield variable
        value = vars(value)
    for member in value.values() if isinstance(value, dict) else ():
        yield from _secret_variables(member)
