"""Takes a review's link to a person without the agent: in a browser on this machine, or through a webhook."""

import asyncio
import base64
import binascii
import hmac
from collections.abc import Coroutine
from dataclasses import replace
from secrets import token_urlsafe

import aiohttp
from yarl import URL

from gateway import __version__
from gateway.auth.browser import open_in_browser
from gateway.auth.proxies import proxy_for
from gateway.config.review import ReviewSettings
from gateway.config.values import ConfigError
from gateway.core.background import spawn_into
from gateway.core.clock import Clock, back_off
from gateway.core.exchange.faults import Fault
from gateway.core.log import log
from gateway.core.wire import codec
from gateway.proxy.stages.reviews.case import Case
from gateway.proxy.stages.reviews.links import Links
from gateway.proxy.stages.reviews.results import prompt_of, timestamp
from gateway.proxy.stages.reviews.status import Asked, CaseFacts, CaseState
from gateway.telemetry.redaction.scrubber import Scrubber
from gateway.telemetry.redaction.secrets import SHORTEST_ANSWER, Secrets, values_in

_REQUEST_SECONDS = 10.0


class Announcer:
    def __init__(self, settings: ReviewSettings, clock: Clock, secrets: Secrets) -> None:
        self._secrets = secrets
        self._settings = settings
        self._clock = clock
        self._key = _signing_key(settings.webhook_secret)
        self._proxy = proxy_for(URL(settings.webhook)) if settings.webhook else None
        self._running: set[asyncio.Task[None]] = set()

    def announce(self, case: Case, asked: Asked, links: Links) -> None:
        link = links.for_person(case.facts)
        if self._settings.access == "browser":
            if asked.number > case.shown:
                self._start(self._open_browser(case, link))
        elif self._settings.webhook is not None:
            assert case.call is not None
            scrubber = self._secrets.of(case.call.route, case.call.caller, only_certain=True)
            scrubber = scrubber.also(values_in(case.answers), SHORTEST_ANSWER)
            self._start(self._post(case, _message(case.facts, asked, link, scrubber), self._settings.webhook))

    def _start(self, work: Coroutine[object, object, None]) -> None:
        spawn_into(self._running, work)

    def _failed(self, case: Case, cause: str) -> None:
        """Unless the person has another way to the question, nobody would ever answer it."""
        log.warning("review_undelivered", route=case.facts.route, error=cause)
        if case.state is CaseState.ASKING and not self._settings.agent_gets_link and case.facts.app_key is None:
            case.interrupt(Fault("review_undelivered", f"The call was cancelled without approval: {cause}."))

    async def _open_browser(self, case: Case, link: str) -> None:
        if not await open_in_browser(link):
            self._failed(case, "no browser could be opened on the gateway's machine; set BROWSER, or change --review")

    async def _post(self, case: Case, body: bytes, url: str) -> None:
        message_id = f"msg_{token_urlsafe(16)}"
        deadline, attempt = self._clock.now() + self._settings.webhook_timeout, 0
        while (cause := await self._post_once(url, message_id, body)) is not None:
            if (left := deadline - self._clock.now()) <= 0:
                self._failed(case, f"the request could not be sent to review.webhook, because {cause}")
                return
            await self._clock.sleep(min(left, back_off(attempt, first=0.5, most=10)))
            attempt += 1
            if case.state is not CaseState.ASKING:
                return

    async def _post_once(self, url: str, message_id: str, body: bytes) -> str | None:
        """Why it failed, or None. The webhook's URL is often a secret, so no cause quotes it."""
        sent_at = str(int(self._clock.wall()))
        headers = {
            "Content-Type": "application/json",
            "User-Agent": f"mcp-era-gateway/{__version__}",
            "webhook-id": message_id,
            "webhook-timestamp": sent_at,
        }
        if self._key is not None:
            signature = hmac.digest(self._key, f"{message_id}.{sent_at}.".encode() + body, "sha256")
            headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS)) as session,
                session.post(url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False) as response,
            ):
                return None if 200 <= response.status < 300 else f"it answered HTTP {response.status}"
        except TimeoutError:
            return f"it did not answer within {_REQUEST_SECONDS:g} s"
        except (aiohttp.ClientError, OSError) as error:
            return f"the request failed with {type(error).__name__}"

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


def _signing_key(secret: str | None) -> bytes | None:
    """Standard Webhooks writes a key as `whsec_` and base64. Any other text is the key itself."""
    if secret is None or not secret.startswith("whsec_"):
        return None if secret is None else secret.strip().encode()
    try:
        return base64.b64decode(secret.strip().removeprefix("whsec_").rstrip("=") + "==")
    except (binascii.Error, ValueError):
        raise ConfigError("review.webhook_secret: what follows whsec_ is not base64") from None


def _message(facts: CaseFacts, asked: Asked, link: str, scrubber: Scrubber) -> bytes:
    """A chat tool keeps the message and shows it to many, so it holds no secret. The page shows the whole question."""
    facts = facts.as_shown_with(asked)
    prompt = prompt_of(replace(asked, params=scrubber.texts(asked.params)))
    text = f"{_who(facts)} needs an answer to run {_quoted(facts.name[:200])}: {_quoted(prompt)}\n{link}"
    return codec.dumps(
        {
            "type": "review.requested",
            "version": 1,
            "text": text,
            "review_url": link,
            "case_id": facts.id,
            "route": facts.route,
            "tool": facts.name,
            "caller": facts.caller_name,
            "client": facts.client_name,
            "prompt": prompt,
            "expires_at": timestamp(asked.expires_at),
        }
    )


def _who(facts: CaseFacts) -> str:
    """A client can give any name, so that must not pass for a verified caller's."""
    if facts.caller_name:
        return _quoted(facts.caller_name[:200])
    return f"An unverified client, {_quoted(facts.client_name[:200])}," if facts.client_name else "An unverified client"


def _quoted(text: str) -> str:
    """As a code span, with Slack's three escapes, so that a chat tool makes no mention, link or markup of it."""
    line = " ".join(text.replace("`", "'").split())
    return "`" + line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") + "`"
