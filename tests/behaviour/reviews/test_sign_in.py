"""`sign_in`: against oidc-provider-mock in real Chromium, and against a scripted provider for tokens that are wrong."""

import base64
import hashlib

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from tests.behaviour.auth.issuer import Issuer
from tests.behaviour.reviews.helpers import (
    Page,
    answers,
    asking_server,
    await_review,
    client_of,
    hitl,
    reviewed,
    try_all_that_the_model_saw,
)
from tests.support.peers import peer_program
from tests.support.processes import free_port
from tests.support.scripted_clients import accept

pytestmark = pytest.mark.slow


async def test_an_approver_may_answer_and_another_account_may_not(rig, page, start_process):
    port, ada = free_port(), '{"sub": "u-17", "email": "Ada@example.com", "email_verified": true}'
    start_process(
        [peer_program("oidc", "oidc-provider-mock"), "-p", port, "-n", "true", "--user-claims", ada], port=port
    )
    provider = {"issuer": f"http://localhost:{port}", "client_id": "gateway", "client_secret": "s3cret"}
    settings = {"review.sign_in": provider | {"approvers": ["ada@example.com"]}, "timeouts.hold": 7}
    server = await reviewed(rig, access="sign_in", settings=settings)
    case = await try_all_that_the_model_saw(rig, client := await client_of(rig))

    async def sign_in_as(subject):
        await page.locator("input[name=sub]:not([type=hidden])").fill(subject)
        await page.keyboard.press("Enter")

    await page.goto(case["review_url"])
    await sign_in_as("mallory")
    await page.get_by_role("heading", name="You may not answer this review.").wait_for()
    assert "Sure?" not in await page.content()
    assert server.answers() == []

    await page.get_by_role("link", name="Sign in with another account").click()
    await sign_in_as("u-17")
    await page.get_by_label("answer").fill("yes")
    await page.get_by_role("button", name="Accept").click()
    await page.get_by_role("heading", name="Accepted by Ada@example.com.").wait_for()
    assert answers(await await_review(client, case)) == [accept(answer="yes")]


class Provider(Issuer):
    """Signs in whoever comes, with `claims` in the ID token."""

    claims = None

    async def _serve(self, request):
        if request.path == "/.well-known/openid-configuration" and not self.is_down:
            return web.json_response(self._metadata())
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
    own_tokens = {"auth.mode": "jwt", "auth.jwt.issuer": provider.url, "auth.jwt.audience": "mcp"}
    await rig.serve(server, own_tokens | provider.review())
    alices, bobs = [
        hitl(await (await client_of(rig, headers=provider.headers(name, aud="mcp"))).call("deploy", {"ask": ["form"]}))
        for name in ("alice", "bob")
    ]
    page = await Page.open(person, alices["review_url"])
    assert (await Page.open(person, bobs["review_url"])).status == 403
    assert (await page.press(at=bobs["review_url"])).status == 403
    assert (await page.press(key="")).status == 400
    without_cookie = await Page.open(rig.http, page.url, "POST", data=page.hidden | accept(), allow_redirects=False)
    assert without_cookie.headers["Location"].startswith(provider.url)
    assert server.answers() == []
    assert "Accepted by alice." in (await page.press(field0="yes")).text
    assert len(server.answers()) == 1


async def test_without_allow_caller_an_approver_answers_only_the_calls_of_others(rig, provider, person):
    own_tokens = {"auth.mode": "jwt", "auth.jwt.issuer": provider.url, "auth.jwt.audience": "mcp"}
    await rig.serve(await asking_server(rig), own_tokens | provider.review(approvers="alice", allow_caller=False))
    for caller, status in (("alice", 403), ("bob", 200)):
        client = await client_of(rig, headers=provider.headers(caller, aud="mcp"))
        case = hitl(await client.call("deploy", {"ask": ["form"]}))
        assert (await Page.open(person, case["review_url"])).status == status


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"auth_time": 2**40}, 200),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "email_verified": True}, 200),
        ({"auth_time": 2**40, "sub": "eve", "email": "ada@example.com", "email_verified": False}, 403),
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
