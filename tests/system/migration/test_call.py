"""`call`, as a process."""

import asyncio
import json

import pytest

from tests.support.gateways import gateway_command
from tests.support.processes import run
from tests.support.scripted_server import MODERN, form, text
from tests.system.migration.helpers import ELICIT, LEGACY, asking, cli, returning


def answers_in(server):
    return [request.message.get("result") for request in server.answers()]


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("client", ["2025-06-18", MODERN])
async def test_questions_at_the_terminal_in_each_pairing(rig, client, revision):
    server = await rig.server(revision)
    server.tools["deploy"] = asking(server, form("First?"), form("Second?"), form("Third?"))
    done = await cli("call", "deploy", "--revision", client, "--upstream", server.url, stdin="y\none\n\nn\n")
    assert (done.returncode, done.stdout) == (0, "one decline cancel\n")
    assert "First?" in done.stderr and "The input ended" in done.stderr


async def test_each_kind_of_field_is_typed_and_asked_again_until_it_fits(rig):
    server = await rig.server()
    fields = {
        "count": {"type": "integer"},
        "sure": {"type": "boolean"},
        "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}]},
        "tags": {"type": "array", "items": {"type": "string", "enum": ["a", "b"]}},
        "note": {"type": "string"},
        "ratio": {"type": "number", "default": 0.5},
    }

    @server.tool
    async def ask(turn):
        schema = {"type": "object", "properties": fields, "required": ["count"]}
        await turn.ask(ELICIT, {"message": "\x1b[2JFill in", "requestedSchema": schema})
        prompt = {"role": "user", "content": {"type": "text", "text": "Name a river"}}
        sample = await turn.ask("sampling/createMessage", {"messages": [prompt], "maxTokens": 5})
        return text(sample["result"]["content"]["text"] + "\x1b]0;title\x07")

    typed = "y\n\nmany\n3\nn\nxl\ns\na, b\n\n\nNile\n"
    done = await cli("call", "ask", "--upstream", server.url, stdin=typed)
    content = {"count": 3, "sure": False, "size": "s", "tags": ["a", "b"], "ratio": 0.5}
    assert answers_in(server)[0] == {"action": "accept", "content": content}
    assert done.stdout.startswith("Nile") and "\x1b" not in done.stdout + done.stderr


async def test_answers_from_a_file_go_only_where_they_fit(rig, tmp_path):
    server = await rig.server()
    server.tools["deploy"] = asking(server, form("Staging?"), form("Production?"), form("Staging?"), form("Typed?"))
    entries = [
        {"when": "Typed", "action": "accept", "content": {"answer": 7}},
        {"when": "Staging", "action": "accept", "content": {"answer": "yes"}},
    ]
    (answers := tmp_path / "answers.json").write_text(json.dumps(entries))
    done = await cli("call", "deploy", "--answers", answers, "--upstream", server.url, stdin="y\nyes\n")
    assert done.stdout == "yes cancel cancel cancel\n"
    answers.write_text('[{"wen": "Staging", "action": "accept"}]')
    done = await cli("call", "deploy", "--answers", answers, "--upstream", server.url)
    assert (done.returncode, "answer 1: 'wen'" in done.stderr, server.runs["deploy"]) == (2, True, 1)


async def test_an_answers_file_loads_as_other_files_do(rig, tmp_path):
    server = await rig.server()

    @server.tool
    async def ask(turn):
        fields = {"ratio": {"type": "number"}, "note": {"type": "string"}}
        await turn.ask(ELICIT, {"message": "Fill in", "requestedSchema": {"type": "object", "properties": fields}})
        return text("done")

    written = '// Mine.\r\n[{"action": "accept", "content": {"ratio": 1.50, "note": "1.50\u2028",},},]'
    (answers := tmp_path / "answers.json").write_bytes(written.encode("utf-8-sig"))
    await cli("call", "ask", "--answers", answers, "--upstream", server.url)
    assert answers_in(server) == [{"action": "accept", "content": {"ratio": 1.5, "note": "1.50\u2028"}}]
    answers.write_text('[\n{"action": "accept"\n"when": "a"}]')
    done = await cli("call", "ask", "--answers", answers, "--upstream", server.url)
    assert "answers.json:3: expected ','" in done.stderr


@pytest.mark.parametrize("form", ["text", "json"])
async def test_a_result_outlives_an_ascii_locale(rig, form):
    server = await rig.server()

    @server.tool
    async def greet(turn):
        return text(f"Zoë {turn.arguments['name']}")

    command = gateway_command("call", "greet", "--arg", "name=Éva", "--format", form, "--upstream", server.url)
    done = await asyncio.to_thread(run, command, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert "Zoë Éva" in done.stdout


async def test_arguments_take_their_types_from_the_schema(rig, tmp_path):
    server = await rig.server()
    server.schemas["echo"] = {"type": "object", "properties": {"version": {"type": "string"}, "n": {"type": "integer"}}}

    @server.tool
    async def echo(turn):
        return text("", structuredContent=turn.arguments | (await turn.ask("roots/list"))["result"])

    arguments = ["--args", '{"big": 12345678901234567890123}', "--arg", "version=1.10", "--arg", "n=3"]
    done = await cli("call", "echo", *arguments, "--root", tmp_path, "--format", "json", "--upstream", server.url)
    roots = [{"uri": tmp_path.resolve().as_uri()}]
    expected = {"big": 12345678901234567890123, "version": "1.10", "n": 3, "roots": roots}
    assert json.loads(done.stdout)["structuredContent"] == expected


async def test_exit_statuses(rig):
    server = await rig.server()
    server.tools["fails"] = returning(text("no", isError=True))
    runs = (["fails"], ["unknown"], ["fails", "--args", "[]"])
    assert [(await cli("call", *args, "--upstream", server.url)).returncode for args in runs] == [1, 1, 2]
