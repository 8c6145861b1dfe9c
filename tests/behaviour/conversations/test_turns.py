"""When a call may go, with the test's own time."""

import pytest

from gateway.proxy.upstream.legacy.turns import ToolHabits, Turns
from tests.support.clock import ManualClock


class Session(Turns):
    """A call is named by its tool and a number, such as "pay 1"."""

    def __init__(self):
        self.clock, self.habits, self.sent = ManualClock(), ToolHabits(), []
        self.habits.note_list({"tools": [{"name": "look", "annotations": {"readOnlyHint": True}}, {"name": "pay"}]})
        super().__init__(self.habits, self.clock, 30)

    def start(self, *calls, step=Turns.before_request):
        for call in calls:
            step(self, call, ("tools/call", call.split()[0]), lambda call=call: self.sent.append(call))

    def take(self):
        sent, self.sent = self.sent, []
        return sent


@pytest.fixture
def session():
    return Session()


@pytest.fixture
def loose(session):
    session.habits.note_loose_question(set())
    return session


async def test_others_wait_a_second_at_most_for_a_tools_first_call_and_never_again(session):
    session.start("pay 1", "pay 2", "pay 3")
    await session.clock.advance(0.99)
    assert session.take() == ["pay 1"]
    await session.clock.advance(0.01)
    assert session.take() == ["pay 2", "pay 3"]
    session.start("pay 4", "pay 5")
    assert session.take() == ["pay 4", "pay 5"]


async def test_a_first_call_behind_a_slow_one_goes_before_the_rest(session):
    session.start("build 1", "pay 1", "pay 2")
    await session.clock.advance(0.75)
    assert session.take() == ["build 1", "pay 1"]
    session.habits.note_loose_question(set())
    await session.clock.advance(0.5)
    assert session.take() == []


def test_after_a_loose_question_tools_take_turns_in_order_and_read_only_ones_do_not(loose):
    loose.start("pay 1", "unlisted 1", "look 1", "pay 2")
    assert loose.take() == ["pay 1", "look 1"]
    loose.end("pay 1")
    loose.start("pay 1", step=Turns.before_answer)
    loose.end("unlisted 1")
    loose.end("pay 2")
    assert loose.take() == ["unlisted 1", "pay 2", "pay 1"]


def test_a_read_only_tool_that_has_asked_takes_turns(loose):
    loose.habits.note_loose_question({("tools/call", "look")})
    loose.start("look 1", "look 2")
    assert loose.take() == ["look 1"]


async def test_a_turn_lasts_five_seconds_and_no_call_waits_over_the_limit(loose):
    loose.start(*(f"pay {number}" for number in range(10)))
    await loose.clock.advance(29.9)
    assert len(loose.take()) == 6
    await loose.clock.advance(0.1)
    assert len(loose.take()) == 4


@pytest.mark.parametrize("server_ends_it", [False, True])
async def test_the_next_turn_waits_until_a_cancelled_call_can_no_longer_ask(loose, server_ends_it):
    loose.start("pay 1", "pay 2")
    loose.cancelled("pay 1")
    await loose.clock.advance(2.9)
    assert loose.take() == ["pay 1"]
    if server_ends_it:
        loose.end("pay 1")
    else:
        await loose.clock.advance(0.11)
    assert loose.take() == ["pay 2"]


def test_a_call_that_ends_while_it_waits_is_never_sent(loose):
    loose.start("pay 1", "pay 2", "pay 3")
    loose.end("pay 2")
    loose.end("pay 1")
    assert loose.take() == ["pay 1", "pay 3"]
