"""The seven promises, as checks of everything that the server and the clients have seen so far."""

import asyncio
import json
import re
from collections import Counter

from tests.support.scripted_clients import META, PATIENCE_SECONDS
from tests.system.promises.story import EXTRA, SECRET

QUESTION_CAPABILITIES = {"elicitation", "sampling", "roots"}


async def check_all(world, owed):
    try:
        await no_hang(world, owed)
    finally:  # a hang is often only the sign of another broken promise
        for check in (once, right_caller, no_invented_consent, unchanged, honest_capabilities, no_secrets_out):
            check(world)
    only_faults_cause_errors(world)
    world.heard.clear()


def once(world):
    runs = Counter((story.tag, turn.params.get("requestState")) for story, turn in world.turns)
    assert max(runs.values(), default=1) == 1, f"once: a tool ran twice: {runs.most_common(1)}"
    for question in world.questions.values():
        assert len(world.deliveries(question)) <= 1, f"once: {question.name} was answered twice"
    for story in world.stories.values():
        for retry in story.retries:
            results = [response["result"] for response in retry.responses if "result" in response]
            assert all(result == results[0] for result in results), f"once: a repeat of {story} got another result"
    assert all("error" in response for response in world.refusals), "once: a spent or foreign round took an answer"


def right_caller(world):
    for user, story, message in world.heard:
        for tag in re.findall(r"\bcall[0-9]+\b", json.dumps(message)):
            owner = world.stories[tag]
            assert owner.user is user, f"right caller: {user.name} heard of {owner}: {message}"
            # What a legacy server says without naming a call goes to its legacy client on any stream, as if direct.
            names_no_call = user.era == world.server.era and message.get("method") not in (
                None,
                "notifications/progress",
            )
            assert owner is story or names_no_call, f"right caller: {story} heard of {owner}: {message}"
        if "method" not in message and "id" in message:  # the refusal to resume a cancelled call has no id
            assert message["id"] == story.request_id, f"right caller: {story} got {message}"
    users_of = {}
    for story, turn in world.turns:
        if turn.session is not None:
            assert users_of.setdefault(turn.session, story.user) is story.user, "right caller: a session was shared"
        if turn.request is not None:
            assert turn.request.headers["Authorization"].endswith(story.user.name), "right caller: other credentials"


def no_invented_consent(world):
    for question in world.questions.values():
        for answer in world.deliveries(question):
            if answer not in (None, {"action": "cancel"}):
                said = {name: (question.given or {}).get(name) for name in ("action", "content")}
                got = {name: answer.get(name) for name in said}
                assert got == said, f"no invented consent: {question.name} got {got}, but the person said {said}"


def unchanged(world):
    carriers = [part for _, turn in world.turns for part in (turn.params, turn.arguments, turn.params["_meta"])]
    for _, _, message in world.heard:
        result = message.get("result")
        if message.get("method") == "elicitation/create":
            carriers.append(message["params"])
        elif result is not None and "requestState" in result:
            carriers += [request["params"] for request in result.get("inputRequests", {}).values()]
        elif result is not None and result.get("_meta", {}).get("mcp-era-gateway/state") != "lost":
            carriers.append(result)  # the server's, unlike the gateway's own word of lost state
    for question in world.questions.values():
        carriers += [answer for answer in world.deliveries(question) if answer and answer["action"] == "accept"]
    for carrier in carriers:
        assert carrier.get("x-extra") == EXTRA["x-extra"], f"unchanged: {carrier!a}"


def honest_capabilities(world):
    for story, turn in world.turns:
        meta = turn.params["_meta"]
        told = (
            meta[f"{META}clientCapabilities"]
            if world.server.era == "modern"
            else turn.session.handshake["capabilities"]
        )
        assert set(told) & QUESTION_CAPABILITIES == set(story.user.client.capabilities), f"honest capabilities: {told}"
    for user, _, message in world.heard:
        assert '"maxTokens"' not in json.dumps(message), f"honest capabilities: {user.name} was asked to sample"


def no_secrets_out(world):
    responses = [message for _, _, message in world.heard] + world.refusals
    errors = [
        message["error"] for message in responses + [a.message for a in world.server.answers()] if "error" in message
    ]
    families = world.rig.gateway.metrics.registry.collect()
    metrics = " ".join({value for family in families for sample in family.samples for value in sample.labels.values()})
    for place, written in {"a log": repr(world.logs), "a metric": metrics, "an error": repr(errors)}.items():
        is_clean = SECRET not in written and "meg1." not in written
        assert is_clean, f"no secrets out: {place} holds one"


async def no_hang(world, owed):
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while owed:
        owed[:] = [(what, condition) for what, condition in owed if not condition()]
        assert asyncio.get_running_loop().time() < deadline, f"no hang: still waiting for {[what for what, _ in owed]}"
        await asyncio.sleep(0.002)
    for task in world.tasks:
        if task.done() and not task.cancelled():
            task.result()


def only_faults_cause_errors(world):
    """The other half of "no hang": a gateway that failed every call would keep all the rest."""
    for story in world.stories.values():
        if story.ending is not None and "error" in story.ending:
            assert story.is_hurt, f"no hang: {story} failed with no fault: {story.ending}"
            assert story.ending["error"].get("data"), f"no hang: the error names no cause: {story.ending}"
        assert story.readers or story.round or not story.is_awaited, f"no hang: {story} ended with no response"
    assert not [entry for entry in world.logs if entry["event"] == "internal_error"]
