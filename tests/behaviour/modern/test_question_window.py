"""A round waits for more questions, unless its tool has always asked one at a time."""

import asyncio

import pytest

from gateway.config.load import load_settings
from gateway.config.values import ConfigError
from tests.behaviour.bridging.helpers import ELICIT, served
from tests.support.scripted_clients import accept, until
from tests.support.scripted_server import form, text

# A round that waits this out never goes out, so no test here depends on speed.
ENDLESS = 3600


class Asking:
    """Two tools that ask for each group of fields in turn. Within a group, `more` lets the next question go."""

    async def start(self, rig):
        # Without a setting of its own, the route would share the default section that `set_window` changes.
        server = await served(rig, settings={"timeouts.question_window": 0.01})
        server.tools["one"] = server.tools["other"] = self._tool
        self.client, self.more = rig.modern(), asyncio.Semaphore(0)
        self._downstream = rig.gateway.routes["default"].endpoint.modern
        for _ in range(2):
            assert await self.finish(await self.call("a", "b")) == (["a", "b"], "ab")
        self.set_window(ENDLESS)
        return self

    def set_window(self, seconds):
        object.__setattr__(self._downstream._context.settings.timeouts, "question_window", seconds)

    async def _tool(self, turn):
        await turn.write(b": open\n\n")
        answers = []
        for group in turn.arguments["groups"]:
            asked = []
            for field in group:
                if asked:
                    await self.more.acquire()
                asked.append(asyncio.ensure_future(turn.ask(ELICIT, form("Sure?", field))))
            answers += await asyncio.gather(*asked)
        return text("".join(value for answer in answers for value in answer["result"]["content"].values()))

    async def call(self, *groups, tool="one"):
        return await self.client.call(tool, {"groups": groups})

    async def finish(self, reply):
        """Answers each field with its name. Returns the fields of each round, and the result's text."""
        rounds = []
        while asked := reply.result.get("inputRequests"):
            rounds.append("".join(asked))
            reply = await self.client.retry(reply, {field: accept(**{field: field}) for field in asked})
        return rounds, reply.text

    async def state_with(self, questions):
        """The call's state, once it has this many open questions."""
        running = self._downstream.calls.running
        await until(lambda: [len(call.rounds.questions) for call in running] == [questions])
        await asyncio.sleep(0.01)
        return next(iter(running)).state.name

    async def waits(self, tool="one"):
        calling = asyncio.ensure_future(self.call("a", tool=tool))
        try:
            return await self.state_with(1) == "GATHERING"
        finally:
            calling.cancel()


async def test_a_tool_that_asks_one_at_a_time_is_not_waited_for_but_another_is(rig):
    asking = await Asking().start(rig)
    assert await asking.finish(await asking.call("a", "b", "c")) == (["a", "b", "c"], "abc")
    assert await asking.waits("other")


async def test_a_question_that_misses_its_round_goes_in_the_next_and_the_window_is_back(rig):
    asking = await Asking().start(rig)
    first = await asking.call("ab")
    asking.more.release()
    assert await asking.state_with(2) == "PARKED"
    asking.set_window(0)
    assert await asking.finish(first) == (["a", "b"], "ab")
    for _ in range(2):
        await asking.finish(await asking.call("a", "b"))
    asking.set_window(ENDLESS)
    assert await asking.waits()


def test_a_file_that_still_asks_to_keep_the_window_is_told_that_the_setting_has_gone(tmp_path):
    (file := tmp_path / "gateway.yaml").write_text(
        "upstream: http://localhost/mcp\ntimeouts: {skip_question_window: false}"
    )
    with pytest.raises(ConfigError, match=r"timeouts.skip_question_window.*removed in 0.3.0; delete it"):
        load_settings({}, {}, file)
