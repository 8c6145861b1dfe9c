"""What each chat tool is sent, how it is signed, and when it is sent again."""

import base64
import json
import re
from email.utils import formatdate

import pytest
import standardwebhooks

from tests.behaviour.reviews.helpers import Webhook, answers, await_review, client_of, decide, details, hitl, reviewed
from tests.support.scripted_clients import META, accept, until
from tests.support.scripted_server import form

MARKUP = "<!channel> @everyone <users/all> <@U1> `x`\n[a](https://example.com) <https://example.com|b>"
QUOTED = "`<!channel> @everyone <users/all> <@U1> 'x' [a](https://example.com) <https://example.com|b>`"
SENTENCE = f"An unverified client, `ada`, needs an answer to run `deploy`: {QUOTED}"
WITHOUT_BRACKETS = SENTENCE.replace("<", "\N{FULLWIDTH LESS-THAN SIGN}")
KEY = base64.b64encode(b"0123456789abcdef0123456789abcdef").decode()


def body_for(service, link):
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": SENTENCE}]}],
        "actions": [{"type": "Action.OpenUrl", "title": "Review", "url": link}],
    }
    return {
        "slack": {
            "text": WITHOUT_BRACKETS,
            "blocks": [
                {"type": "section", "text": {"type": "plain_text", "text": WITHOUT_BRACKETS, "emoji": False}},
                {"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Review>"}},
            ],
            "unfurl_links": False,
        },
        # Mattermost reads `type` as a kind of post, and Google Chat refuses any member that it does not know.
        "mattermost": {"text": f"{WITHOUT_BRACKETS}\n<{link}|Review>"},
        "google_chat": {"text": f"{WITHOUT_BRACKETS}\n<{link}|Review>"},
        "discord": {"content": f"{SENTENCE}\n<{link}>", "allowed_mentions": {"parse": []}, "flags": 4},
        "teams": {
            "type": "message",
            "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
        },
    }[service]


async def announce(rig, webhook, settings, message="Sure?", client_name="ada", tool="deploy"):
    server = await reviewed(rig, access="webhook", settings={"review.webhook": webhook.url} | settings)
    server.tools[tool] = server.tools["deploy"]
    client, named = await client_of(rig), {f"{META}clientInfo": {"name": client_name, "version": "1"}}
    return client, hitl(await client.call(tool, {"ask": [["elicitation/create", form(message)]]}, meta=named))


def texts_in(value):
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


every_service = pytest.mark.parametrize("service", ["slack", "mattermost", "google_chat", "discord", "teams"])


@every_service
async def test_text_stays_text_and_the_link_decides(rig, service):
    webhook = await Webhook().start(rig)
    client, case = await announce(rig, webhook, {"review.webhook_format": service}, MARKUP)
    message = await webhook.message()
    link = re.search(r"http://127[^|>\"]+", json.dumps(message))[0]
    assert message == body_for(service, link)
    await decide(rig, link, field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


@every_service
async def test_the_longest_message_fits_every_service(rig, service):
    webhook = await Webhook().start(rig)
    await announce(rig, webhook, {"review.webhook_format": service}, "😀" * 9000, "😀" * 9000, "t" * 300)
    # Discord takes 2,000 characters, a section in Slack 3,000, Teams 28 KB, and Google Chat 32,000 bytes.
    assert max(len(text.encode("utf-16-le")) // 2 for text in texts_in(await webhook.message())) <= 2000
    assert len(webhook.requests[0][1]) <= 28_000


@pytest.mark.parametrize(
    ("secret", "receivers"),
    [(f"whsec_{KEY}",) * 2, (KEY, KEY), (KEY.rstrip("=") + "\n", KEY), ("a secret in words", b"a secret in words")],
)
async def test_a_standard_webhooks_library_takes_the_signature(rig, secret, receivers):
    webhook = await Webhook().start(rig)
    await announce(rig, webhook, {"review.webhook_secret": secret}, "Sûr ?")
    await webhook.message()
    headers, body = webhook.requests[0]
    assert standardwebhooks.Webhook(receivers).verify(body, headers)["prompt"] == "Sûr ?"


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
async def test_retry_after_is_kept_to_even_past_the_timeout(rig, status, as_date):
    webhook = await Webhook().start(rig)
    await rig.clock.advance(-rig.clock.wall() % 1)
    webhook.status = status
    webhook.headers = {"Retry-After": formatdate(rig.clock.wall() + 45, usegmt=True) if as_date else "45"}
    client, case = await announce(rig, webhook, {})
    await until(lambda: rig.clock.has_timer(45))
    webhook.status = 200
    await rig.clock.advance(45)
    await decide(rig, (await webhook.message(2))["review_url"], field0="yes")
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


@pytest.mark.parametrize(("status", "headers"), [(400, {}), (404, {}), (410, {}), (429, {"Retry-After": "86400"})])
async def test_a_lasting_refusal_ends_the_call_at_once(rig, status, headers):
    webhook = await Webhook().start(rig)
    webhook.status, webhook.headers = status, headers
    told = await await_review(*await announce(rig, webhook, {}))
    assert (details(told)["reason"], f"HTTP {status}" in told.text) == ("review_undelivered", True)
    assert len(webhook.requests) == 1
