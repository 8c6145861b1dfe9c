"""`replay --learn` and `--baseline`, and the warnings about `--ignore`."""

import json
import shutil

import pytest

from gateway.config.values import ConfigError
from gateway.core.exchange.outcome import Outcome
from gateway.migration.replay.baseline import load_baseline
from gateway.migration.replay.outcomes import differing_paths, differing_question_paths
from tests.support.scripted_server import form, text
from tests.support.tools import ROOT
from tests.system.migration.helpers import asked, asking, cli, line, replay, returning, write

FIXTURE = ROOT / "tests" / "fixtures" / "baseline-v1.yaml"
GONE = object()


def order(run, **changes):
    """What the same call returns in each of three runs."""
    members = {
        "id": ["o_0a1b2c3d4e", "o_5f6a7b8c9d", "o_1122aabb33"][run],
        "created_at": f"2026-12-2{run}T10:00:0{run}Z",
        "tags": ["a", "b", "c"][run:] + ["a", "b", "c"][:run],
        "note": f"Charged 40 EUR, took {run + 10} ms",
        "host": ["north", "south", "east"][run],
        "total": 40,
    } | changes
    members = {name: value for name, value in members.items() if value is not GONE}
    return text(json.dumps(members), structuredContent=members)


@pytest.fixture
async def learned(rig, path, baseline):
    """The server, once a baseline has been learned from it."""
    server = await rig.server()
    server.tools["order"] = returning(order(1))
    assert (await replay(write(path, line("order", order(0))), server, baseline=baseline, learn=True)).status == 0
    return server


async def test_it_learns_each_sort_of_noise_once(learned, path, baseline):
    assert [(entry.path.rpartition(".")[2], entry.kind, entry.after) for entry in load_baseline(baseline).varies] == [
        ("created_at", "time", None),
        ("host", "value", None),
        ("id", "id", None),
        ("note", "number", "took"),
        ("tags", "order", None),
    ]
    learned.tools["order"] = returning(order(2))
    assert (await replay(path, learned)).status == 1
    assert (await replay(path, learned, baseline=baseline)).status == 0


@pytest.mark.parametrize(
    "change",
    [
        {"id": GONE},
        {"id": 7},
        {"id": None},
        {"host": GONE},
        {"host": ["north"]},
        {"created_at": "yesterday"},
        {"created_at": 1766734896},
        {"tags": ["a", "b"]},
        {"tags": ["a", "b", "d"]},
        {"tags": ["a", "b", "c", "c"]},
        {"note": "Charged 400 EUR, took 12 ms"},
        {"total": 41},
    ],
)
async def test_what_was_learned_hides_no_real_change(learned, path, baseline, change):
    learned.tools["order"] = returning(order(2, **change))
    [(_, place)] = (await replay(path, learned, baseline=baseline)).differences
    assert place.split(".")[2] == next(iter(change))


async def test_a_learned_id_hides_no_changed_schema_and_an_ignore_that_does_says_so(rig, path, baseline):
    server = await rig.server()
    server.tools["order"] = returning(order(1))
    server.schemas["order"] = {"type": "object", "properties": {"id": {"type": "string"}}}
    await replay(write(path, line("order", order(0))), server, baseline=baseline, learn=True)
    server.schemas["order"] = {"type": "object", "properties": {"id": {"type": "integer"}}}
    replayed = await replay(path, server, baseline=baseline)
    assert (replayed.status, [entry["grade"] for entry in replayed.json["definitions"]]) == (1, ["breaking"])
    server.tools["order"] = returning(order(1, id=GONE))
    replayed = await replay(path, server, baseline=baseline, ignore=["id", "host", "nowhere"], ignore_text=["z{9}"])
    assert [warning.partition(", at")[0] for warning in replayed.json["warnings"]] == [
        "--ignore id hid a breaking change of a tool",
        "--ignore id hid a value that came, went or changed its type",
        "--ignore nowhere matched nothing.",
        "--ignore-text z{9} matched nothing.",
    ]
    assert replayed.status == 0 and "Warning: --ignore id hid" in replayed.reports["text"]


async def test_unordered_things_with_fresh_ids_lines_and_a_tools_own_cursor(rig, path, baseline):
    def page(run):
        things = [{"id": f"t_{run}{n}abcdef01", "name": name} for n, name in enumerate("abc")]
        return text("3 found", structuredContent={"things": things[run:] + things[:run], "next_cursor": f"c/{run}=="})

    def lines(run):
        return text("\n".join(["first one", "and the second", "third"][run:] + ["first one", "and the second"][:run]))

    server = await rig.server()

    def serve(run):
        async def more(turn):
            return text("ok" if turn.arguments == {"cursor": f"c/{run}==", "thing": f"t_{run}0abcdef01"} else "lost")

        server.tools = {"search": returning(page(run)), "more": more, "names": returning(lines(run))}

    following = line("more", text("ok"), arguments={"cursor": "c/0==", "thing": "t_00abcdef01"})
    write(path, line("search", page(0)), following, line("names", lines(0)))
    serve(1)
    assert (await replay(path, server, baseline=baseline, learn=True)).status == 0
    assert sorted(entry.kind for entry in load_baseline(baseline).varies) == ["id", "id", "order", "order"]
    serve(2)
    assert (await replay(path, server, baseline=baseline)).verdicts == ["same"] * 3


async def test_an_id_that_the_old_server_kept_may_not_change(rig, path, baseline):
    server = await rig.server()
    server.tools = {"find": returning(text("cus_0a1b2c3d4e")), "bill": returning(text("ok"))}
    write(path, line("find", text("cus_0a1b2c3d4e")), line("bill", text("ok"), arguments={"who": "cus_0a1b2c3d4e"}))
    await replay(path, server, baseline=baseline, learn=True)
    server.tools["find"] = returning(text("cus_9f8e7d6c5b"))
    assert (await replay(path, server, baseline=baseline)).verdicts == ["different", "same"]


async def test_a_question_is_never_learned(rig, path, baseline):
    server = await rig.server()
    server.tools["wipe"] = asking(server, form("Delete 3000 files?"))
    write(path, line("wipe", text("yes"), questions=[asked("Delete 3 files?")]))
    assert (await replay(path, server, baseline=baseline, learn=True)).status == 1
    assert load_baseline(baseline).varies == []  # nor is the outcome of the call that got no answer
    baseline.write_text("version: 1\nvaries: [{path: message, as: value}]")
    assert (await replay(path, server, baseline=baseline)).differences[0][0] == "question_changed"
    assert not any(b"accept" in request.raw for request in server.received)


async def test_version_1_opens_and_learning_again_keeps_what_people_wrote(rig, path, baseline):
    server = await rig.server()
    server.tools["order"] = returning(order(2, currency="EUR"))
    write(path, line("order", order(0)))
    replayed = await replay(path, server, baseline=shutil.copy(FIXTURE, baseline))
    assert (replayed.status, replayed.json["warnings"], replayed.json["calls"][0]["accepted"]) == (0, [], 1)
    assert [(entry["name"], entry["grade"]) for entry in replayed.json["definitions"]] == [("legacy_order", "accepted")]
    server.tools["order"] = returning(order(1, total=41))
    await replay(path, server, baseline=baseline, learn=True)
    before, after = load_baseline(FIXTURE), load_baseline(baseline)
    assert (after.accepted, after.varies[:-1], after.varies[-1].kind) == (before.accepted, before.varies, "number")
    assert baseline.read_text().startswith("# A baseline in version 1")
    assert len((await replay(path, server, baseline=baseline)).json["warnings"]) == 2  # neither acceptance is needed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: the file is empty"),
        ("version: 2", ":1: version: this gateway reads version 1"),
        ("varies: []", ":1: version: "),
        ("version: 1\nvary: []", ":2: vary: unknown key; did you mean 'varies'?"),
        ("version: 1\nvaries:\n  - {path: a, as: date}", ":3: varies.as: expected 'id', 'time'"),
        ("version: 1\nvaries:\n  - {path: a..b, as: id}", ":3: varies.path: 'a..b' is not a path"),
        ("version: 1\nvaries:\n  - {path: questions.0, as: value}", ":3: varies: a question cannot vary"),
        ("version: 1\nvaries:\n  - path: a\n    as: id\n    after: #", ":3: varies: `after` is empty"),
        (
            "version: 1\nvaries:\n  - {tool: a, path: a, as: id}",
            ":3: varies.tool: unknown key; expected one of call, reason, path, as,",
        ),
        ("version: 1\naccepted:\n  - call: refund", ":3: accepted: give the difference's path or kind"),
        ("version: 1\ndefinitions:\n  tools/list: ['{']", ":3: definitions.tools/list: this is not JSON"),
    ],
)
def test_a_mistake_is_named_with_its_line(baseline, content, message):
    baseline.write_text(content)
    with pytest.raises(ConfigError) as raised:
        load_baseline(baseline)
    assert f"{baseline}{message}" in str(raised.value)


async def test_a_misspelt_call_is_warned_of(learned, path, baseline):
    baseline.write_text(baseline.read_text().replace("call: order", "call: Order", 1))
    assert (await replay(path, learned, baseline=baseline)).json["warnings"] == [
        "The baseline has values that vary for Order, and no call of that name was replayed."
    ]


async def test_learning_overwrites_no_other_file_and_sends_nothing_then(rig, path):
    server = await rig.server()
    original = write(path, line("order", order(0)), line("order", order(0))).read_text()
    done = await cli("replay", path, "-y", "--learn", path, "--upstream", server.url)
    assert (done.returncode, path.read_text(), server.received) == (2, original, [])


def test_two_live_outcomes_are_compared_as_replay_does():
    first, second = Outcome(order(0)), Outcome(order(1, total=41) | {"resultType": "complete", "isError": False})
    paths = differing_paths("tools/call", {"name": "order"}, first, second, baseline=load_baseline(FIXTURE))
    assert paths == ["result.structuredContent.total"]
    assert differing_paths("tools/call", {"name": "order"}, first, Outcome.error(-32603, "boom")) == ["result"]
    assert differing_question_paths("elicitation/create", form("a"), form("a") | {"mode": "form"}) == []
    assert differing_question_paths("elicitation/create", form("a"), form("b")) == ["questions.0.params.message"]
