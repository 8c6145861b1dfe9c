"""A person's tokens for one server, in a file that only they can read and that several processes share."""

import asyncio
import contextlib
import fcntl
import hashlib
import json
import os
import re
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from yarl import URL

from gateway.config.upstream import UpstreamSettings
from gateway.core.log import log
from gateway.proxy.upstream.oauth.endpoints import OAuthClient
from gateway.proxy.upstream.oauth.source import TokenUnavailable

_VERSION = 1
_LOCK_POLL_SECONDS = 0.05


class StoredSignIn(BaseModel):
    """The file's format. Members that a later release adds are kept."""

    model_config = ConfigDict(frozen=True, extra="allow")

    version: Literal[1] = 1
    issuer: str
    resource: str
    token_endpoint: str
    revocation_endpoint: str | None = None
    client: OAuthClient
    # Those that were asked for. The authorization server may have granted fewer.
    scopes: list[str]
    # Both are None once the authorization server has ended the sign-in. The client is then still good.
    access_token: str | None = Field(repr=False)
    refresh_token: str | None = Field(repr=False)
    renew_at: float | None


class TokenFile:
    """The file of one server. Its name comes from the server's URL, so a token can go to no other."""

    def __init__(self, upstream: UpstreamSettings) -> None:
        assert upstream.url is not None and upstream.oauth is not None
        url = URL(upstream.url).with_user(None).with_fragment(None)
        # Not under XDG_STATE_HOME: hosts strip that variable, and `stdio` must find what `login` wrote.
        folder = upstream.oauth.token_folder or Path("~/.mcp-era-gateway/tokens")
        server = f"{url.origin()}{url.raw_path_qs}" + (f" {upstream.socket.absolute()}" if upstream.socket else "")
        host = re.sub(r"[^a-z0-9.-]", "_", url.raw_host or "")[:100]
        name = f"{host}-{hashlib.sha256(server.encode(errors='surrogateescape')).hexdigest()[:24]}.json"
        self.path = Path(os.path.expanduser(folder)) / name  # noqa: PTH111 - pathlib fails where there is no home

    def read(self) -> StoredSignIn | None:
        with self._explaining_errors():
            try:
                with self.path.open("rb") as file:
                    status, text = os.fstat(file.fileno()), file.read()
            except (FileNotFoundError, NotADirectoryError):
                return None
            if status.st_uid != os.geteuid():
                raise TokenUnavailable(f"{self.path} belongs to another user")
            if status.st_mode & 0o077:
                self.path.chmod(0o600)
                log.warning("token_file_exposed", error=f"Others could read {self.path}. Consider `logout`.")
        try:
            content = json.loads(text)
            if isinstance(content, dict) and isinstance(content.get("version"), int) and content["version"] > _VERSION:
                raise TokenUnavailable(f"{self.path} was written by a newer release. Upgrade, or delete it")
            return StoredSignIn.model_validate(content)
        except (ValueError, RecursionError):  # its text would quote tokens
            log.warning("token_file_damaged", error=f"{self.path} cannot be read, so a new sign-in is needed.")
            return None

    def write(self, stored: StoredSignIn) -> None:
        """Call it under `lock("change")`. A reader sees the old file or the new one, never a part."""
        with self._explaining_errors():
            descriptor, draft = tempfile.mkstemp(dir=self.path.parent, suffix=".draft")  # its mode is 0600
            try:
                with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                    file.write(stored.model_dump_json(indent=2) + "\n")
                    file.flush()
                    os.fsync(descriptor)
                Path(draft).replace(self.path)
            finally:
                Path(draft).unlink(missing_ok=True)

    def delete(self) -> None:
        with self._explaining_errors():
            self.path.unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def lock(self, purpose: Literal["change", "browser"], seconds: float) -> AsyncIterator[None]:
        """Excludes other processes. There are two locks, so that a refresh need not wait for a person."""
        with self._explaining_errors():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path.with_suffix(f".{purpose}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            deadline = asyncio.get_running_loop().time() + seconds
            while not self._try_lock(descriptor):
                if asyncio.get_running_loop().time() > deadline:
                    raise TokenUnavailable(f"another process has held {self.path} for {seconds:g} s")
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            yield
        finally:
            os.close(descriptor)  # which frees the lock, as the death of the process would

    def _try_lock(self, descriptor: int) -> bool:
        with self._explaining_errors():
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TokenUnavailable(f"cannot use {self.path} (upstream.oauth.token_folder): {error.strerror}") from None
