"""Settings with which reviews cannot work. The start and the `validate` command make the same checks."""

from yarl import URL

from gateway.config.settings import Settings
from gateway.config.values import ConfigError, HostPort, is_loopback


def check_reviews(settings: Settings, listen: HostPort, public_base: str | None) -> None:
    """`listen` is where the page is served, and `public_base` is how people reach it, if not directly."""
    review = settings.review
    if review.access == "browser" and not is_loopback(listen.host):
        raise ConfigError("--review browser is for a gateway on a person's own machine: listen on loopback")
    if public_base is None and not is_loopback(listen.host):
        raise ConfigError(f"reviews need --public-url, because people cannot open a link to {listen}")
    if public_base is not None and URL(public_base).scheme != "https" and not is_loopback(URL(public_base).host or ""):
        raise ConfigError("reviews need a --public-url with https://, because whoever reads a link can answer it")
    has_no_approvers = review.access == "sign_in" and review.sign_in is not None and not review.sign_in.approvers
    if has_no_approvers and (others := settings.routes.keys() - routes_whose_callers_answer(settings)):
        raise ConfigError(
            f"route {min(others)}: nobody could answer a review. List review.sign_in.approvers, or let callers "
            "answer their own: set auth.jwt.issuer to the same issuer, and leave allow_caller on."
        )


def routes_whose_callers_answer(settings: Settings) -> set[str]:
    """Only on these is a caller's name a subject of the OpenID provider."""
    if (sign_in := settings.review.sign_in) is None or not sign_in.allow_caller:
        return set()
    return {
        name
        for name, route in settings.routes.items()
        if route.auth.mode != "keys" and route.auth.jwt is not None and route.auth.jwt.issuer == sign_in.issuer
    }
