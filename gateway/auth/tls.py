"""TLS contexts that follow their files, since certificates are renewed more often than gateways are restarted."""

import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from gateway.auth.secret_sources import REREAD_SECONDS
from gateway.config.settings import ListenerTlsSettings
from gateway.config.upstream import UpstreamTlsSettings
from gateway.config.values import ConfigError
from gateway.core.clock import Clock
from gateway.core.log import log


class _RenewingContext(ssl.SSLContext):
    """Event loops start each connection with `wrap_bio`, which this hands to a context built from the latest files."""

    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, build: Callable[[], ssl.SSLContext], files: list[Path | None], clock: Clock) -> None:
        self._build = build
        self._files = [file.expanduser() for file in files if file is not None]
        self._clock = clock
        self._checked_at = clock.now()
        self._contents = self._read()
        self._current = build()

    def _read(self) -> list[int] | None:
        try:
            return [hash(file.read_bytes()) for file in self._files]
        except OSError:
            return None

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if (now := self._clock.now()) - self._checked_at >= REREAD_SECONDS:
            self._checked_at = now
            if (contents := self._read()) != self._contents:
                self._contents = contents
                try:
                    self._current = self._build()
                except ConfigError as error:
                    log.warning("certificate_unreadable", error=f"{error}. The last certificate stays in use.")
        return self._current.wrap_bio(*arguments, **options)


def _load_identity(context: ssl.SSLContext, setting: str, cert_file: Path, key_file: Path | None) -> None:
    def refuse_password() -> bytes:  # OpenSSL would ask at the terminal
        raise ConfigError(f"{setting}: the private key in {key_file or cert_file} is encrypted")

    files = f"{cert_file} and {key_file}" if key_file else str(cert_file)
    try:
        context.load_cert_chain(cert_file.expanduser(), key_file and key_file.expanduser(), refuse_password)
    except ssl.SSLError:
        raise ConfigError(f"{setting}: expected a PEM certificate and the key that matches it in {files}") from None
    except OSError as error:
        raise ConfigError(f"{setting}: cannot read {files}: {error.strerror}") from None


def listener_context(settings: ListenerTlsSettings, clock: Clock) -> ssl.SSLContext:
    def build() -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        _load_identity(context, "http.tls", settings.cert_file, settings.key_file)
        return context

    return _RenewingContext(build, [settings.cert_file, settings.key_file], clock)


def client_context(setting: str, settings: UpstreamTlsSettings | None, clock: Clock) -> ssl.SSLContext | None:
    """None stands for the system's authorities and no client certificate."""
    if settings is None:
        return None

    def build() -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=settings.ca_file and settings.ca_file.expanduser())
        except ssl.SSLError:
            raise ConfigError(f"{setting}.ca_file: {settings.ca_file} holds no PEM certificate") from None
        except OSError as error:
            raise ConfigError(f"{setting}.ca_file: cannot read {settings.ca_file}: {error.strerror}") from None
        if settings.cert_file is not None:
            _load_identity(context, setting, settings.cert_file, settings.key_file)
        return context

    return _RenewingContext(build, [settings.ca_file, settings.cert_file, settings.key_file], clock)
