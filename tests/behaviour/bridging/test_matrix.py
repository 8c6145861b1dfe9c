"""Every client revision with every server revision. Each message must be of its type in the receiver's schema."""

import functools

import pytest

from tests.behaviour.bridging import samples
from tests.behaviour.bridging.helpers import (
    CANCELLED,
    ELICIT,
    LOG,
    PROGRESS,
    TOOLS_CHANGED,
    UPDATED,
    hanging,
    input_required,
    listening,
    served,
    token_of,
)
from tests.support.schemas import REVISIONS, official_schema, validator
from tests.support.scripted_clients import META, until
from tests.support.scripted_server import MODERN


@functools.cache
def definitions(revision):
    schema = official_schema(revision)
    return schema.get("$defs") or schema["definitions"]


def type_of(method, revision):
    """Fails for a method that the revision does not have."""
    (name,) = (
        name
        for name, shape in definitions(revision).items()
        if shape.get("properties", {}).get("method", {}).get("const") == method
        and name.endswith(("Request", "Notification"))
        and not name.startswith(("Client", "Server"))
    )
    return name


def check_result(revision, method, result):
    name = type_of(method, revision).replace("Request", "Result")
    if result.get("resultType") == "input_required":
        name = "InputRequiredResult"
        for request in result["inputRequests"].values():
            validator(revision, type_of(request["method"], revision)).validate(request)
    validator(revision, name if name in definitions(revision) else "EmptyResult").validate(result)


def check(revision, message, answers=None):
    """`answers` is the method of the request, if the message is a response."""
    validator(revision, "JSONRPCMessage").validate(message)
    if "method" in message:
        validator(revision, type_of(message["method"], revision)).validate(message)
    elif "result" in message:
        check_result(revision, answers, message["result"])


class Server:
    """Offers the samples of its revision, and keeps the answers that it gets."""

    def __init__(self, scripted, peer):
        self.peer = peer
        self.scripted, self.revision = scripted, scripted.revision
        self.results, self.answers, self.asked = samples.results(self.revision), {}, {}
        scripted.methods = {method: functools.partial(self.offer, method) for method in samples.REQUESTS}
        scripted.tools["rich"] = self.rich

    async def offer(self, method, turn):
        return self.results[method]

    async def rich(self, turn):
        await turn.notify(PROGRESS, {"progressToken": token_of(turn), "progress": 1})
        await turn.notify(LOG, {"level": "error", "data": {"a": 1}})
        questions = samples.questions(self.revision, self.peer)
        if self.revision != MODERN:
            for method, params in questions.items():
                response = await turn.ask(method, params)
                self.asked[response["id"]] = method
                self.answers |= {method: response["result"]} if "result" in response else {}
        elif "inputResponses" in turn.params:
            self.answers = turn.params["inputResponses"]
        else:
            if "elicitation" not in turn.params["_meta"][f"{META}clientCapabilities"]:
                del questions[ELICIT]
            return input_required("state", **{method: (method, params) for method, params in questions.items()})
        return self.results["tools/call"]

    def check_all_received(self):
        for item in self.scripted.received:
            method = item.message.get("method")
            if method == "server/discover":  # the two probes cannot know their receiver's era
                check(MODERN, item.message)
            elif method == "initialize" and self.revision == MODERN:
                check(item.message["params"]["protocolVersion"], item.message)
            elif item.verb == "POST":
                check(self.revision, item.message, self.asked.get(item.message.get("id")))
        for method, answer in self.answers.items():
            check_result(self.revision, method, answer)


async def modern_tour(client, server):
    """Returns each reply with the method that it answers; the last is the tool's."""
    meta = {"progressToken": "p", f"{META}logLevel": "info"}
    stream = await listening(client, toolsListChanged=True, resourceSubscriptions=["file:///a"])
    await hear_changes(stream, server)
    replies = [("subscriptions/listen", stream), ("server/discover", await client.request("server/discover"))]
    replies.append(("tools/call", reply := await client.call("rich", meta=meta)))
    while requests := reply.result.get("inputRequests"):
        answers = {key: samples.answer(request["method"], MODERN, server.revision) for key, request in requests.items()}
        replies.append(("tools/call", reply := await client.retry(reply, answers, meta=meta)))
    return replies


async def legacy_tour(client, server):
    replies, revision = [("initialize", client.greeting)], client.greeting.result["protocolVersion"]
    uri = {"uri": "file:///a"}
    for method, params in {"ping": {}, "logging/setLevel": {"level": "info"}, "resources/subscribe": uri}.items():
        replies.append((method, await client.request(method, params)))
    await hear_changes(stream := await client.stream(), server)
    replies += [(None, stream), ("resources/unsubscribe", await client.request("resources/unsubscribe", uri))]
    reply = await client.open("tools/call", {"name": "rich"}, meta={"progressToken": "p"})
    while message := await reply.next():
        if "method" in message and "id" in message:
            await client.answer(message, samples.answer(message["method"], revision, server.revision))
    return [*replies, ("tools/call", reply)]


async def hear_changes(stream, server):
    await server.publish(TOOLS_CHANGED)
    await server.publish(UPDATED, {"uri": "file:///a"})
    assert [(await stream.next())["method"] for _ in range(2)] == [TOOLS_CHANGED, UPDATED]


@pytest.mark.parametrize("revision", REVISIONS)
def test_the_samples_are_valid_in_their_own_revision(revision):
    for method, result in samples.results(revision).items():
        check_result(revision, method, result | ({"resultType": "complete"} if revision == MODERN else {}))
    for method, params in samples.questions(revision, revision).items():
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        validator(revision, type_of(method, revision)).validate(request)
        check_result(revision, method, samples.answer(method, revision, revision))


@pytest.mark.parametrize(("newer", "older"), [(MODERN, "2025-11-25"), ("2025-06-18", "2025-03-26")])
def test_the_samples_need_translating(newer, older):
    assert not validator(older, "CallToolResult").is_valid(samples.results(newer)["tools/call"])


@pytest.mark.slow
@pytest.mark.parametrize("server_revision", REVISIONS)
@pytest.mark.parametrize("client_revision", REVISIONS)
async def test_every_message_fits_its_receiver(rig, client_revision, server_revision):
    definitions(client_revision)  # skips at once if the schemas are missing
    scripted = await served(rig, server_revision)
    server, capabilities = Server(scripted, client_revision), samples.capabilities(client_revision)
    is_modern = client_revision == MODERN
    client = rig.modern(capabilities) if is_modern else await rig.legacy(client_revision, capabilities)

    replies = await (modern_tour if is_modern else legacy_tour)(client, scripted)
    assert replies[-1][1].text == "hello"
    assert set(server.answers) == set(samples.questions(min(client_revision, server_revision), MODERN))
    assert {PROGRESS, LOG} <= {message.get("method") for _, reply in replies for message in reply.messages}
    for method, params in samples.REQUESTS.items():
        replies.append((method, reply := await client.request(method, params)))
        assert next(iter(server.results[method])) in reply.result
    replies.append((None, unknown := await client.call("unknown")))
    assert unknown.error["code"] == -32601

    abandoned = await hanging(client, request_id="abandoned")
    abandoned.hang_up() if is_modern else await client.notify(CANCELLED, {"requestId": "abandoned"})
    await until(lambda: not scripted.hanging and (server_revision == MODERN or scripted.got(CANCELLED)))

    server.check_all_received()
    for method, reply in replies:
        for message in reply.messages:
            check(client_revision, message, method)
