"""`sign_in`: against npm's oidc-provider in Chromium, and against a scripted provider for tokens that are wrong."""

import asyncio
import base64
import hashlib
import os
import re

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from gateway.cluster.store.base import StoreDown
from gateway.config.values import ConfigError
from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.reviews.helpers import (
    Page,
    answers,
    asking_server,
    await_review,
    client_of,
    elicit,
    hitl,
    reviewed,
    try_all_that_the_model_saw,
)
from tests.support.clock import ManualClock
from tests.support.memory_store import MemoryStore
from tests.support.oidc_provider import start_oidc_provider
from tests.support.processes import PATIENCE_SECONDS, free_port
from tests.support.scripted_clients import accept
from tests.support.scripted_server import MODERN

pytestmark = pytest.mark.slow


async def sign_in_as(page, name):
    await page.locator("input[name=login]").fill(name)
    await page.locator("input[name=password]").fill("any")
    await page.get_by_role("button", name="Sign-in").click()
    await page.get_by_role("button", name="Continue").click()


@pytest.fixture
def real_provider(start_process):
    """The gateway's settings for a provider that, as the standard says, gives address and groups only at UserInfo."""
    address = f"127.0.0.1:{free_port()}"
    client = {"client_id": "gateway", "client_secret": "s3cret"}
    registered = client | {"redirect_uris": [f"http://{address}/reviews/signed-in"]}
    issuer = start_oidc_provider(start_process, clients=[registered], conformIdTokenClaims=True)
    approvers = {"approvers": ["ADA@example.com"], "approver_claims": {"groups": ["team-of-grace"]}}
    return {"listen": address, "review.sign_in": {"issuer": issuer} | client | approvers, "timeouts.hold": 7}


async def test_an_approver_may_answer_and_another_account_may_not(rig, page, real_provider):
    server = await reviewed(rig, access="sign_in", settings=real_provider)
    case = await try_all_that_the_model_saw(rig, client := await client_of(rig))
    await page.goto(case["review_url"])
    await page.get_by_role("link", name="Cancel").click()
    await page.get_by_text("The provider refused it (access_denied)").wait_for()
    await page.get_by_role("link", name="Try again").click()
    await sign_in_as(page, "mallory")
    await page.get_by_role("heading", name="You may not answer this review.").wait_for()
    assert "Sure?" not in await page.content()
    inbox = await page.context.request.get(f"http://{rig.gateway.address}/reviews/")
    assert "No reviews need your answer" in await inbox.text()

    await page.context.clear_cookies(name=re.compile("^_session"))  # the provider's own
    await page.get_by_role("link", name="Sign in with another account").click()
    await sign_in_as(page, "ada")
    await page.get_by_label("answer").fill("yes")
    await page.context.clear_cookies(name=re.compile("^mcp-review"))
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Nothing was sent.").wait_for()
    assert server.answers() == []
    await page.get_by_role("link", name="Sign in again").click()
    await page.get_by_label("answer").fill("yes")
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Accepted by ada@example.com.").wait_for()
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


async def test_a_member_of_a_group_works_through_the_inbox_with_one_sign_in(rig, page, real_provider):
    key = {"release-bot": "key-of-the-bot-0123456789"}
    server = await reviewed(rig, access="sign_in", settings=real_provider | {"auth.keys": key})
    client = await client_of(rig, headers={"X-API-Key": key["release-bot"]})
    questions = {
        "deploy": elicit("Deploy checkout 4.2.0 to production?", {"Ticket": {"type": "string"}}, ["Ticket"]),
        "refund": elicit("Refund order 1042? " + "The customer says that the parcel never arrived. " * 4, {}),
        "rollback": elicit("Roll back search to 3.9.1?", {}),
    }
    for name, question in questions.items():

        async def tool(turn, question=question):
            await turn.ask(*question)
            return {"content": []}

        server.tools[name] = tool
    migration = {"sql": "ALTER TABLE orders\n  ADD COLUMN note text DEFAULT 'שלום עולם';", "timeout": 30}
    plan = {"regions": ["eu-west-1", "us-east-2"], "migrations": [migration]}
    await client.call("deploy", {"service": "checkout", "version": "4.2.0", "plan": plan})
    await client.call("refund")

    async def take_pictures(name):
        if folder := os.environ.get("REVIEW_SCREENSHOTS"):
            for width in (400, 1200):
                await page.set_viewport_size({"width": width, "height": 700})
                await page.screenshot(path=f"{folder}/{name}-{width}.png", full_page=True, animations="disabled")

    await page.goto(f"http://{rig.gateway.address}/reviews/")
    await sign_in_as(page, "grace")
    await page.get_by_role("heading", name="2 reviews need your answer").wait_for()
    await page.context.clear_cookies(name=re.compile("^_session"))  # so a second sign-in would ask for a password
    await client.call("rollback")
    await page.get_by_role("heading", name="3 reviews need your answer").wait_for()
    await take_pictures("inbox")
    await page.get_by_role("link", name="Deploy checkout").click()
    await page.get_by_label("Ticket").fill("CHG-1")
    await take_pictures("page")
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Accepted by grace@example.com.").wait_for()
    await page.get_by_role("link", name="All reviews").click()
    await page.get_by_role("link", name="Refund order").click()
    await page.get_by_role("button", name="Decline").click()
    await page.get_by_role("heading", name="Declined").wait_for()
    assert [item.message["result"]["action"] for item in server.answers()] == ["accept", "decline"]


class Provider(Issuer):
    """Signs in whoever comes, with `claims` in the ID token."""

    claims = None
    subject_types = ("public",)

    async def _serve(self, request):
        if request.path == "/.well-known/openid-configuration" and not self.is_down:
            return web.json_response(self._metadata() | {"subject_types_supported": self.subject_types})
        return await super()._serve(request)

    def _exchange(self, form):
        asked = self._codes.pop(form["code"])
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        assert asked["code_challenge"] == proof.decode().rstrip("=")
        claims = {"aud": "gateway", "nonce": asked["nonce"], "iat": int(self.clock.wall())} | (self.claims or {})
        return web.json_response({"access_token": "a", "token_type": "Bearer", "id_token": self.token(**claims)})

    def review(self, **more):
        return {"review.access": "sign_in", "review.sign_in": {"issuer": self.url, "client_id": "gateway"} | more}


@pytest.fixture
async def provider(rig):
    async with Provider(rig.clock) as provider:
        yield provider


@pytest.fixture
async def person():
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True)) as session:
        yield session


async def test_the_callers_own_subject_may_answer_and_no_other(rig, provider, person):
    server = await asking_server(rig)
    await rig.serve(server, own_tokens(provider) | provider.review())
    alices, bobs = [
        hitl(await (await client_of(rig, headers=provider.headers(name, aud="mcp"))).call("deploy", {"ask": ["form"]}))
        for name in ("alice", "bob")
    ]
    page = await Page.open(person, alices["review_url"])
    assert (await Page.open(person, bobs["review_url"])).status == 403
    assert (await page.press(at=bobs["review_url"])).status == 403
    assert (await page.press(key="")).status == 400
    without_cookie = await Page.open(rig.http, page.url, "POST", data=page.hidden | accept(), allow_redirects=False)
    assert (without_cookie.status, "Nothing was sent." in without_cookie.text) == (401, True)
    assert server.answers() == []
    assert "Accepted by alice." in (await page.press(field0="yes")).text
    assert len(server.answers()) == 1


def own_tokens(provider):
    return {"auth.mode": "jwt", "auth.jwt.issuer": provider.url, "auth.jwt.audience": "mcp"}


async def review_of(rig, provider, subject, **claims):
    client = await client_of(rig, headers=provider.headers(subject, aud="mcp", **claims))
    return hitl(await client.call("deploy", {"ask": ["form"]}))["review_url"]


# For each provider: its kind of subjects, Ada's ID token, and the access tokens of Ada and Bob.
TOKENS = {
    "standard": ("public", {"sub": "ada"}, {"subject": "ada"}, {"subject": "bob"}),
    "entra": (
        "pairwise",
        {"sub": "x1", "oid": "o-ada"},
        {"subject": "y1", "oid": "o-ada"},
        {"subject": "y2", "oid": "o-bob"},
    ),
    "okta": (
        "public",
        {"sub": "00u1"},
        {"subject": "ada@a.example", "uid": "00u1"},
        {"subject": "bob@a.example", "uid": "00u2"},
    ),
}


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize("allow_caller", [False, True])
async def test_a_caller_is_recognised_though_its_two_tokens_differ(rig, provider, person, kind, allow_caller):
    subject_type, id_token, adas_token, bobs_token = TOKENS[kind]
    provider.subject_types, provider.claims = [subject_type], id_token | {"roles": ["approver"]}
    more = {} if allow_caller else {"approver_claims": {"roles": "approver"}, "allow_caller": False}
    await rig.serve(await asking_server(rig), own_tokens(provider) | provider.review(**more))
    adas, bobs = await review_of(rig, provider, **adas_token), await review_of(rig, provider, **bobs_token)
    open_to_ada, barred = (adas, bobs) if allow_caller else (bobs, adas)
    page = await Page.open(person, open_to_ada)
    assert (page.status, (await Page.open(person, barred)).status, (await page.press(at=barred)).status) == (
        200,
        403,
        403,
    )
    inbox = await Page.open(person, f"http://{rig.gateway.address}/reviews/")
    assert (open_to_ada in inbox.html, barred in inbox.html) == (True, False)


async def test_pairwise_subjects_with_nothing_else_in_common_answer_nothing(rig, provider, person):
    provider.subject_types = ["pairwise"]
    await rig.serve(
        await asking_server(rig), own_tokens(provider) | provider.review(approvers="alice", allow_caller=False)
    )
    page = await Page.open(person, await review_of(rig, provider, "y1"))
    assert (page.status, "no claim in common" in page.text) == (403, True)


@pytest.mark.parametrize(
    "auth",
    [
        {},
        {"auth.keys": {"ada": "key-of-ada-0123456789"}},
        {"auth.jwt.issuer": "http://127.0.0.1:9", "auth.jwt.audience": "a"},
    ],
    ids=["anonymous", "keys", "another issuer"],
)
async def test_it_does_not_start_where_callers_cannot_be_compared_with_approvers(rig, provider, auth):
    with pytest.raises(ConfigError, match="allow_caller is off, but a caller could not be recognised"):
        await rig.serve(await asking_server(rig), auth | provider.review(approvers="ada", allow_caller=False))


@pytest.mark.parametrize(("max_age", "sign_ins"), [(300, [1, 2]), (0, [2, 3])])
async def test_a_sign_in_counts_for_other_reviews_only_within_max_age(rig, provider, person, max_age, sign_ins):
    await rig.serve(await asking_server(rig), provider.review(approvers="alice", max_age=max_age))
    client, counts = await client_of(rig), []
    for round_of_reviews in ([1, 2], [3]):
        provider.claims = {"auth_time": int(rig.clock.wall())}
        for number in round_of_reviews:
            case = hitl(await client.call("deploy", {"ask": ["form"], "number": number}))
            assert (await Page.open(person, case["review_url"])).status == 200
        counts.append(len(provider.authorizations))
        await rig.clock.advance(301)
    assert counts == sign_ins


async def test_the_inbox_shows_the_reviews_of_every_replica_and_of_one_that_has_gone(
    rig, start_replicas, provider, person
):
    server, store = await asking_server(rig, MODERN), MemoryStore(ManualClock())
    replicas = await start_replicas(server, 3, provider.review(approvers="alice") | {"drain.grace": 0}, store)
    clients = [await client_of(rig, url=replica.url) for replica in replicas]
    ids = [hitl(await client.call("deploy", {"ask": ["form"], "at": client.url}))["case_id"] for client in clients]

    async def listed_at(replica):
        page = await Page.open(person, f"http://{replica.address}/reviews/")
        assert "may be missing" not in page.text
        return set(re.findall(r"review_[\w-]+", page.html))

    async with asyncio.timeout(PATIENCE_SECONDS):
        while await listed_at(replicas[0]) != set(ids):
            pass  # each replica writes its entry in the background
    await (await Page.open(person, f"http://{replicas[0].address}/reviews/{ids[1]}")).press("decline")
    assert await listed_at(replicas[2]) == {ids[0], ids[2]}
    await replicas[2].drain()
    await replicas[2].close()
    assert await listed_at(replicas[1]) == await listed_at(replicas[0]) == {ids[0], ids[2]}


async def test_an_inbox_that_may_be_incomplete_says_so(rig, start_replicas, provider, person):
    class StoreWithoutIndex(MemoryStore):
        async def get(self, key, *more):
            if key == "waiting-reviews":
                raise StoreDown
            return await super().get(key, *more)

    await start_replicas(await asking_server(rig), 1, provider.review(approvers="alice"), StoreWithoutIndex())
    await (await client_of(rig)).call("deploy", {"ask": ["form"]})
    inbox = (await Page.open(person, f"http://{rig.gateway.address}/reviews/")).text
    assert ("1 review needs" in inbox, "may be missing" in inbox) == (True, True)


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"auth_time": 2**40}, 200),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "email_verified": True}, 200),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "email_verified": False}, 403),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "xms_edov": True}, 200),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "xms_edov": False}, 403),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "preferred_username": "alice"}, 403),
        ({"auth_time": 2**40, "aud": "another-client"}, 503),
        ({"auth_time": 2**40, "iss": "https://another.example.com"}, 503),
        ({"auth_time": 2**40, "nonce": "another"}, 503),
        ({"auth_time": 2**40, "life": -120}, 503),
        ({"auth_time": 2**40, "key": "unpublished", "header": {"kid": "one"}}, 503),
        ({"auth_time": 1}, 503),
        ({}, 503),
    ],
)
async def test_an_id_token_is_checked(rig, provider, person, claims, status):
    await rig.serve(await asking_server(rig), provider.review(approvers="alice, ada@example.com", max_age=300))
    provider.claims = claims
    page = await Page.open(person, hitl(await (await client_of(rig)).call("deploy", {"ask": ["form"]}))["review_url"])
    assert (page.status, "Sure?" in page.text) == (status, status == 200)
    assert provider.authorizations[0]["max_age"] == "300"


async def test_a_sign_in_ends_only_in_the_browser_that_began_it_and_on_any_replica(
    rig, start_replicas, provider, person
):
    first, second = await start_replicas(await asking_server(rig), 2, provider.review(approvers="alice"))
    address = hitl(await (await client_of(rig, url=first.url)).call("deploy", {"ask": ["form"]}))["review_url"]
    provider.is_down = True
    assert "The provider cannot be reached" in (await Page.open(person, address)).text
    provider.is_down = False
    for _ in range(2):
        address = (await Page.open(person, address, allow_redirects=False)).headers["Location"]
    assert "not started in this browser" in (await Page.open(rig.http, address)).text
    assert "Signed in as alice" in (await Page.open(person, URL(address).with_port(second.address.port))).text
