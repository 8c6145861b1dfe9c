"""What version 1 wrote to the store, to other replicas and to browsers still opens."""

import json

import msgspec
from aiohttp.test_utils import make_mocked_request

from gateway.cluster.store.records import open_record
from gateway.config.load import load_settings
from gateway.config.settings import decode_state_key
from gateway.core.clock import Clock
from gateway.core.wire.sealing import Sealer
from gateway.proxy.stages.reviews.results import poll_response
from gateway.proxy.stages.reviews.sign_in import Account, SignIn
from gateway.proxy.stages.reviews.status import CaseStatus
from tests.support.deployments import KEY
from tests.support.tools import ROOT

STORED = json.loads((ROOT / "tests" / "fixtures" / "reviews-v1.json").read_text())
SEALER = Sealer([decode_state_key(KEY)])


def test_the_record_of_a_call():
    assert open_record(SEALER, "review:abc", STORED["record"].encode()) == {"case_id": STORED["case_id"]}


def test_a_relayed_status():
    status = msgspec.convert(STORED["relayed_status"], CaseStatus)
    assert (poll_response(status)["status"], status.ending.body["content"][0]["text"]) == ("completed", "done")


def test_an_account_cookie_opens_for_its_own_case_only():
    provider = {"issuer": "https://id.example.com", "client_id": "gateway"}
    settings = load_settings({"upstream.url": "http://127.0.0.1:9/mcp", "review.sign_in": provider}, {})
    sign_in = SignIn(settings.review.sign_in, settings, SEALER, Clock())
    request = make_mocked_request("GET", "/", {"Cookie": f"mcp-review-account={STORED['account_cookie']}"})
    assert sign_in.account_of(request, STORED["case_id"]) == Account("u-17", "ada@example.com")
    assert sign_in.account_of(request, "review_another") is None
