"""Named API keys, and how a caller's id is built: `KIND:WHO`, then `/DIGEST` if it must be told from its namesakes."""

import hashlib
from collections.abc import Mapping
from urllib.parse import quote

from gateway.auth.challenges import bearer_challenge, bearer_token
from gateway.auth.secret_sources import REREAD_SECONDS, read_secret
from gateway.config.auth import ApiKeySettings, AuthSettings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from gateway.core.exchange.call import Caller
from gateway.core.log import log

_SHORTEST = 16


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def variant_of(caller_id: str, *differences: object) -> str:
    return f"{caller_id}/{digest(*differences)}"


def principal_of(caller_id: str) -> str:
    """What limits count by, so that changing a header brings no new allowance."""
    return caller_id.partition("/")[0]


def _fingerprint(key: str) -> bytes:
    """Keys are looked up by their hash, so the time that a look-up takes says nothing about them."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _keys_of(name: str, source: ApiKeySettings) -> list[str]:
    setting = f"auth.keys.{name}"
    text = read_secret(setting, source.file, source.env) if source.value is None else source.value
    keys = [line.strip() for line in text.splitlines() if line.strip()]
    if not keys and source.file is None:
        raise ConfigError(f"{setting}: the key is empty")
    if any(len(key) < _SHORTEST or len(key.split()) > 1 for key in keys):
        raise ConfigError(f"{setting}: a key needs {_SHORTEST} characters or more, and no space. `keygen` makes one")
    return keys


class ApiKeys:
    """Identifies callers by the keys in the settings."""

    def __init__(self, settings: AuthSettings, clock: Clock) -> None:
        self._sources = settings.keys
        self._header = settings.key_header
        self._clock = clock
        self._has_files = any(source.file for source in settings.keys.values())
        self._callers, self._problems = self._read()
        self._read_at = clock.now()
        if self._problems:
            raise ConfigError("\n".join(self._problems))

    def _read(self) -> tuple[dict[bytes, Caller | None], list[str]]:
        """A key that has a problem lets nobody in."""
        callers: dict[bytes, Caller | None] = {}
        problems = []
        for name, source in self._sources.items():
            caller = Caller(f"key:{quote(name, safe='@ ')}", verified=True, scopes=frozenset(source.scopes), name=name)
            try:
                fingerprints = set(map(_fingerprint, _keys_of(name, source)))
            except ConfigError as error:
                problems.append(str(error))
                continue
            for fingerprint in fingerprints:
                if is_shared := fingerprint in callers:
                    problems.append(f"auth.keys.{name}: another name has the same key")
                callers[fingerprint] = None if is_shared else caller
        return callers, problems

    async def identify(self, headers: Mapping[str, str]) -> Caller:
        if self._has_files and (now := self._clock.now()) - self._read_at >= REREAD_SECONDS:
            known_problems, self._read_at = self._problems, now
            self._callers, self._problems = self._read()
            for problem in self._problems:
                if problem not in known_problems:
                    log.warning("api_key_disabled", error=problem)
        own = headers.get(self._header, "").strip()
        key = bearer_token(headers) if not own or " " in own else own
        if not key:
            raise bearer_challenge(401, f"Send an API key as Authorization: Bearer, or in {self._header}.")
        if (caller := self._callers.get(_fingerprint(key))) is None:
            raise bearer_challenge(401, "The API key is not known.", error="invalid_token")
        return caller

    async def close(self) -> None:
        """It holds nothing open."""
