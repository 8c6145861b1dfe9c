"""`replay --probe`, against a scripted port with one mistake at a time."""

import hashlib
import json
from xml.etree import ElementTree

import pytest

from tests.support.scripted_server import MODERN, RpcError, form, text
from tests.system.migration.helpers import ELICIT, asked, cli, line, replay, returning, settings_for, write

KINDS = [
    "unasked_answer_accepted",
    "invalid_answer_accepted",
    "refusal_ignored",
    "work_repeated",
    "altered_state_accepted",
    "state_not_bound",
    "state_in_one_process",
]


class Port:
    """Its instances share their books. `once` lets a payment be made only once, and `word` rewords its result.

    In `word`, `{count}` is the number of payments so far.
    """

    def __init__(self, mistake=None, *, once=False, word="Paid"):
        self.mistake, self.once, self.word = mistake, once, word
        self.holds, self.paid = 0, []

    async def start(self, rig):
        server, waiting = await rig.server(MODERN), set()
        server.tools = {"pay": lambda turn: self.pay(turn, server, waiting), "books": self.books}
        tools = [{"name": "books", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}]
        server.methods["tools/list"] = returning({"tools": tools})
        return server

    async def books(self, turn):
        return text(json.dumps({"holds": self.holds}))

    def state_for(self, amount, server):
        bound = None if self.mistake == "unbound" else amount
        if self.mistake == "unsigned":
            return json.dumps({"amount": bound})
        return hashlib.sha256(f"{bound} {server.port * (self.mistake == 'own key')}".encode()).hexdigest()

    async def pay(self, turn, server, waiting):
        amount, state = turn.arguments["amount"], turn.params.get("requestState")
        answer, own = turn.params.get("inputResponses", {}).get("ok"), self.state_for(turn.arguments["amount"], server)
        if state is None and self.mistake != "unasked":
            answer = None
        if answer and "content" in answer and answer["content"] != {"answer": "yes"} and self.mistake != "unchecked":
            raise RpcError(-32602, "Not what the form asks for")
        if self.once and amount in self.paid:
            return text("Already paid")
        if state is not None and self.mistake == "unsigned":
            state = json.dumps({"amount": json.loads(state).get("amount")})
        if state not in (None, own):
            raise RpcError(-32602, "Rejected")
        if state is None or self.mistake == "holds again" or (self.mistake == "holds until answered" and not answer):
            self.holds += 1
        if state is None or self.mistake == "logs again":
            await turn.notify("notifications/message", {"level": "info", "data": "Holding the money"})
        if answer is None or (self.mistake == "in memory" and amount not in waiting):
            waiting.add(amount)
            requests = {"ok": {"method": ELICIT, "params": form(f"Pay {amount}?")}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": own}
        is_approved = {
            "decline": answer["action"] != "cancel",
            "cancel": answer["action"] != "decline",
            "content": "content" in answer,
        }.get(self.mistake, answer["action"] == "accept")
        if not is_approved:
            self.holds -= self.mistake != "holds again"
            return text("Not paid")
        self.paid.append(amount)
        return text(f"{self.word.format(count=len(self.paid))} {amount}")


def payment(amount=40, **members):
    logs = {"logs": [{"level": "info", "data": "Holding the money"}]}
    usual = {"questions": [asked(f"Pay {amount}?")], "notifications": logs}
    return line("pay", text(f"Paid {amount}"), arguments={"amount": amount}, **usual | members)


async def probed(rig, path, port, *lines, **options):
    first, second = await port.start(rig), await port.start(rig)
    write(path, *lines or [payment(), line("books", text('{"holds": 1}'))])
    replayed = await replay(path, first, probes=True, **{"second": settings_for(second)} | options)
    return replayed, {probe["kind"]: probe["status"] for probe in replayed.json["probes"]}


async def test_a_sound_port_passes_and_runs_each_approval_twice_more(rig, path):
    replayed, statuses = await probed(rig, path, port := Port())
    assert (replayed.status, statuses, port.paid) == (0, dict.fromkeys(KINDS, "passed"), [40] * 3)


@pytest.mark.parametrize("word", ["Paid", "Sent"])
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        ("decline", "refusal_ignored"),
        ("cancel", "refusal_ignored"),
        ("content", "refusal_ignored"),
        ("unasked", "unasked_answer_accepted"),
        ("unchecked", "invalid_answer_accepted"),
        ("holds again", "work_repeated"),
        ("logs again", "work_repeated"),
        ("unsigned", "altered_state_accepted"),
        ("unbound", "state_not_bound"),
        ("own key", "state_in_one_process"),
        ("in memory", "state_in_one_process"),
        ("holds until answered", None),
        (None, None),
    ],
)
async def test_each_mistake_is_named_and_no_other(rig, path, mistake, kind, word):
    replayed, statuses = await probed(rig, path, port := Port(mistake, word=word))
    assert [name for name, status in statuses.items() if status == "failed"] == [kind] * bool(kind)
    assert set(port.paid) == {40}  # no probe approves anything that was not recorded
    assert (replayed.status, "Fix: " in replayed.reports["text"]) == (int(bool(kind) or word != "Paid"), bool(kind))
    suite = ElementTree.fromstring(replayed.reports["junit"].encode()).find("testsuite")
    assert (len(suite.findall("testcase")), len(suite.findall("*/failure"))) == (
        int(suite.get("tests")),
        int(suite.get("failures")),
    )
    assert "`" not in replayed.reports["html"]
    assert ("<dt>Fix" in replayed.reports["html"]) == bool(kind)


@pytest.mark.parametrize(("mistake", "kind"), [("decline", "refusal_ignored"), ("unsigned", "altered_state_accepted")])
async def test_a_fresh_id_in_the_approved_result_hides_no_mistake(rig, path, mistake, kind):
    recorded = payment() | {"result": text("Receipt 5eed0fa1c999: 40")}
    _, statuses = await probed(rig, path, Port(mistake, word="Receipt 5eed0fa1c{count:03}:"), recorded)
    assert [name for name, status in statuses.items() if status == "failed"] == [kind]


@pytest.mark.parametrize(("mistake", "status"), [("decline", "unknown"), (None, "passed")])
async def test_a_number_that_varies_and_was_not_learned_passes_no_mistake(rig, path, mistake, status):
    recorded = payment() | {"result": text("Took 99 ms for 40")}
    _, statuses = await probed(rig, path, Port(mistake, word="Took {count} ms for"), recorded)
    assert statuses["refusal_ignored"] == status and "failed" not in statuses.values()


async def test_the_first_approval_borrows_the_arguments_of_a_later_one(rig, path, monkeypatch):
    monkeypatch.setattr("gateway.migration.probes.approval._MOST_OTHER_ARGUMENTS", 0)  # as where all are ids
    replayed, _ = await probed(rig, path, Port("unbound"), payment(40), payment(50))
    assert [probe["line"] for probe in replayed.json["probes"] if probe["status"] == "failed"] == [1]


async def test_what_a_probe_cannot_tell_it_says(rig, path):
    replayed, statuses = await probed(rig, path, Port(), payment(notifications={}), second=None)
    assert [kind for kind in KINDS if statuses[kind] == "skipped"] == ["work_repeated", "state_in_one_process"]
    assert replayed.status == 0 and "--second URL" in replayed.reports["text"]
    replayed, statuses = await probed(rig, path, Port("decline", once=True))
    assert set(statuses.values()) == {"unknown"} and 'It said "Already paid"' in replayed.reports["text"]


async def test_an_approval_that_could_not_be_tested_is_no_pass_until_it_has_data_or_is_accepted(rig, path, baseline):
    replayed, _ = await probed(rig, path, Port(once=True))
    [cause] = replayed.json["causes"]
    assert (replayed.status, cause["accept"]) == (1, ["- {call: pay, kind: not_tested}"])
    baseline.write_text(f"version: 1\naccepted:\n{cause['accept'][0]}")
    assert (await probed(rig, path, Port(once=True), baseline=baseline))[0].status == 0

    async def reset():
        port.paid.clear()

    replayed, statuses = await probed(rig, path, port := Port(once=True), reset=reset)
    assert (replayed.status, set(statuses.values())) == (0, {"passed"})


async def test_an_answer_that_says_no_is_no_approval(rig, path):
    server = await rig.server(MODERN)
    question = {"message": "Wait?", "requestedSchema": {"type": "object", "properties": {"wait": {"type": "boolean"}}}}

    @server.tool
    async def book(turn):
        if "inputResponses" in turn.params:
            return text("No booking")
        return {"resultType": "input_required", "inputRequests": {"q": {"method": ELICIT, "params": question}}}

    answered = {"method": ELICIT, "params": question, "answer": {"action": "accept", "content": {"wait": False}}}
    replayed = await replay(write(path, line("book", text("No booking"), questions=[answered])), server, probes=True)
    assert (replayed.status, replayed.json["probes"]) == (0, [])


async def test_a_finding_can_be_accepted(rig, path, baseline):
    baseline.write_text("version: 1\naccepted: [{kind: state_in_one_process, reason: one process}]")
    replayed, statuses = await probed(rig, path, Port("own key"), baseline=baseline)
    assert (replayed.status, statuses["state_in_one_process"], replayed.json["warnings"]) == (0, "accepted", [])


async def test_probes_need_consent_and_a_modern_path(rig, path):
    server = await Port().start(rig)
    done = await cli("replay", write(path, payment()), "--probe", "--upstream", server.url)
    assert (done.returncode, server.received) == (2, []) and "the approvals of 1 tool" in done.stderr
    legacy = await rig.server()
    legacy.tools["pay"] = returning(text("Paid 40"))
    replayed = await replay(path, legacy, probes=True)
    assert replayed.status == 2 and "needs the server's modern path" in replayed.json["stopped"]
