"""Reviews for one process: the cases, a stage for each route, and the page. It is loaded only when they are on."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web

from gateway.config.settings import Settings
from gateway.config.values import HostPort
from gateway.core.clock import Clock
from gateway.core.exchange.ports import Handler
from gateway.core.log import log
from gateway.core.wire.sealing import Sealer
from gateway.proxy.stages.policy.policy import Policy
from gateway.proxy.stages.reviews.announcing import Announcer
from gateway.proxy.stages.reviews.cases import Cases
from gateway.proxy.stages.reviews.checks import check_reviews
from gateway.proxy.stages.reviews.links import PATH, SIGNED_IN, Links
from gateway.proxy.stages.reviews.local import LocalSocket
from gateway.proxy.stages.reviews.page import ReviewPage
from gateway.proxy.stages.reviews.stage import ReviewStage
from gateway.proxy.stages.reviews.status import OtherReplicas
from gateway.telemetry.redaction.secrets import Secrets

if TYPE_CHECKING:
    from gateway.proxy.stages.reviews.sign_in import SignIn

_Stage = Callable[[Handler], Handler]
_HttpHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class Reviews:
    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        sealer: Sealer,
        policy: Policy,
        replica: str,
        others: OtherReplicas | None,
        secrets: Secrets,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._policy = policy
        self._links: Links | None = None
        self._socket: LocalSocket | None = None
        self._announcer = Announcer(settings.review, clock, secrets)
        others = others or OtherReplicas()
        self.cases = Cases(settings, clock, replica, others)
        others.offer(self.cases)
        self.page = ReviewPage(settings.review, clock, self.cases, self.links, _sign_in(settings, sealer, clock))

    def stage(self, gates: Sequence[_Stage]) -> _Stage:
        parts = self._settings, self._clock, self._policy, self.cases, self.links, self._announcer
        return partial(ReviewStage, *parts, gates)

    def beside(self, endpoints: _HttpHandler) -> _HttpHandler:
        """Serves the page on the listener that serves MCP."""

        def serve(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
            return self.page(request) if self._is_page(request.path) else endpoints(request)

        return serve

    def _is_page(self, path: str) -> bool:
        """A route may be named `reviews`, and then keeps the paths that no page has."""
        if not f"{path}/".startswith(PATH):
            return False
        prefixes = [f"{self._settings.prefix_of(name)}/" for name in self._settings.routes]
        is_of_route = any(prefix.startswith(PATH) and path.startswith(prefix) for prefix in prefixes)
        return not is_of_route or path == PATH or path.startswith((f"{PATH}review_", f"{PATH}{SIGNED_IN}"))

    def start(self, scheme: str, address: HostPort, public_base: str | None) -> None:
        """Comes once the page's listener has its address."""
        review = self._settings.review
        check_reviews(self._settings, address, public_base)
        base = public_base or f"{scheme}://{'localhost' if address.host == '::1' else address.host}:{address.port}"
        self._links = Links(review, base)
        self._socket = LocalSocket(review, self._clock, self.cases, self._links)
        redirect = {"redirect_uri": self._links.signed_in} if review.access == "sign_in" else {}
        log.info("reviews_on", access=review.access, **redirect)
        if review.access == "link":
            cause = "The agent gets each review's link, and whoever has the link can approve, the agent included."
            log.warning(
                "agent_can_approve", error=f"{cause} To prevent that, use --review browser, webhook or sign_in."
            )
        if review.webhook is not None and review.webhook_secret is None:
            log.warning(
                "webhook_unsigned", error="Set review.webhook_secret, so that the receiver can check the sender."
            )

    def links(self) -> Links:
        if self._links is None:
            raise RuntimeError("The review page is not being served. Call serve_http() or serve_reviews() first.")
        return self._links

    async def close(self) -> None:
        self.cases.close()
        await self._announcer.close()
        if self._socket is not None:
            await self._socket.close()


def _sign_in(settings: Settings, sealer: Sealer, clock: Clock) -> "SignIn | None":
    if settings.review.access != "sign_in" or settings.review.sign_in is None:
        return None
    from gateway.proxy.stages.reviews.sign_in import SignIn  # Authlib is slow to import

    return SignIn(settings.review.sign_in, settings, sealer, clock)
