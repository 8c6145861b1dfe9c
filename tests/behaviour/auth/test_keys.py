"""Named API keys, and the keys that seal state."""

import pytest
from click.testing import CliRunner

from gateway.cli.main import main
from gateway.config.values import ConfigError
from tests.behaviour.auth.issuer import bearer
from tests.behaviour.auth.parts import ALICE, AS_ALICE, AS_BOB, BOB, KEYS, YES, connect, each_client, tool_server
from tests.support.scripted_server import MODERN


async def status(rig, key):
    return (await rig.modern(headers=bearer(key)).call("hello")).status


@each_client
async def test_a_key_passes_in_either_header_and_never_crosses(rig, era):
    await rig.serve(server := await tool_server(rig), KEYS | {"auth.forward_headers": "Authorization, X-API-Key"})
    for headers in (AS_ALICE, AS_BOB):
        assert (await (await connect(rig, era, headers)).call("hello")).text == "hello"
    assert not [item for item in server.received if "Authorization" in item.headers or "X-API-Key" in item.headers]


@pytest.mark.parametrize("headers", [{}, bearer(ALICE[:-1]), {"X-API-Key": ""}, {"X-API-Key": "é" * 20}])
async def test_anything_else_is_refused(rig, headers):
    await rig.serve(server := await tool_server(rig), KEYS)
    reply = await rig.modern(headers=headers).call("hello")
    assert reply.status == 401
    assert reply.headers["WWW-Authenticate"].startswith("Bearer ")
    assert not server.received


async def test_a_key_file_rotates_under_a_parked_call(rig, tmp_path, monkeypatch):
    monkeypatch.setenv("BOBS_KEY", BOB)
    (file := tmp_path / "key").write_text(f"\ufeff{ALICE}\r\n")
    await rig.serve(await tool_server(rig), {"auth.keys": {"alice": {"file": file}, "bob": {"env": "BOBS_KEY"}}})
    asked = await rig.modern(headers=AS_ALICE).call("deploy")
    file.write_text(f"{ALICE}\n{ALICE}2\n")
    await rig.clock.advance(2)
    assert [await status(rig, key) for key in (ALICE, f"{ALICE}2", BOB)] == [200, 200, 200]
    assert (await rig.modern(headers=bearer(f"{ALICE}2")).retry(asked, YES)).text == "yes"
    file.unlink()
    await rig.clock.advance(2)
    assert [await status(rig, key) for key in (ALICE, f"{ALICE}2", BOB)] == [401, 401, 200]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"a": "hunter2"}, "16 characters"),
        ({"a": ""}, "empty"),
        ({"a": ALICE, "b": ALICE}, "same key"),
        ({"a": {"env": "NO_SUCH_VARIABLE"}}, "NO_SUCH_VARIABLE is not set"),
        ({"a": {"file": "no-such-file"}}, "cannot read no-such-file"),
        ({"a": {}}, "exactly one"),
    ],
)
async def test_a_bad_key_stops_the_start_and_is_not_quoted(rig, keys, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        await rig.serve(await rig.server(), {"auth.keys": keys})
    assert ALICE not in str(error.value)
    assert "hunter2" not in str(error.value)


def keygen():
    result = CliRunner().invoke(main, ["keygen"])
    assert result.exit_code == 0
    return result.stdout.strip()


async def test_state_keys_rotate_with_no_failed_call(rig):
    server, old, new = await tool_server(rig, MODERN), keygen(), keygen()
    clients = []
    for keys in ([old], [old, new], [new, old], [new]):
        await rig.serve(server, KEYS | {"state_keys": ",".join(keys)})
        clients.append(rig.modern(headers=AS_ALICE))
    for step in range(3):  # during a rolling update, a retry may land on either side of a step
        for asking, answering in ((step, step + 1), (step + 1, step)):
            assert (await clients[answering].retry(await clients[asking].call("deploy"), YES)).text == "yes"
    refused = await clients[3].retry(await clients[0].call("deploy"), YES)
    assert refused.error["data"]["reason"] == "unknown_key"
