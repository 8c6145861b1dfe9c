"""Whose question it is, rule by rule. Calls and questions are strings, and the time is the test's."""

import pytest

from gateway.proxy.upstream.legacy.ownership import Ambiguity, Ownership
from tests.support.clock import ManualClock


class Session(Ownership):
    def __init__(self):
        self.clock, self.verdicts = ManualClock(), {}
        super().__init__(self.clock, self._assigned, self._refused)

    def _assigned(self, call, question):
        self.verdicts[question] = call

    def _refused(self, question, why, candidates):
        self.verdicts[question] = why

    def run(self, calls, group="alice"):
        for call in calls:
            self.running(call, group)


@pytest.fixture
def session():
    return Session()


def test_the_only_running_call_owns_it_whatever_else_waits(session):
    session.run("ab")
    session.waiting("a", "alice")
    session.ask("q")
    assert session.verdicts == {"q": "b"}


def test_with_no_call_it_is_refused(session):
    session.ask("q")
    assert session.verdicts == {"q": Ambiguity.NO_CALL}


def test_a_call_that_waits_alone_owns_its_second_question(session):
    session.waiting("a", "alice")
    session.ask("q")
    assert session.verdicts == {"q": "a"}


def test_it_is_held_until_the_others_have_ended_and_a_later_call_is_no_candidate(session):
    session.run("abc")
    session.ask("q")
    session.run("d")
    session.ended("a")
    assert session.verdicts == {}
    session.ended("c")
    assert session.verdicts == {"q": "b"}


async def test_it_is_refused_after_thirty_seconds(session):
    session.run("ab")
    session.ask("q")
    await session.clock.advance(29.9)
    assert session.verdicts == {}
    await session.clock.advance(0.1)
    assert session.verdicts == {"q": Ambiguity.TIMEOUT}


async def test_as_many_questions_as_candidates_are_refused(session):
    session.run("ab")
    session.ask("q")
    session.ask("r")
    await session.clock.advance(0.5)
    assert session.verdicts == {"q": Ambiguity.DEADLOCK, "r": Ambiguity.DEADLOCK}


async def test_two_questions_of_one_call_survive_a_quick_call_beside_it(session):
    session.run("ab")
    session.ask("q")
    session.ask("r")
    session.ended("b")
    await session.clock.advance(60)
    assert session.verdicts == {"q": "a", "r": "a"}


@pytest.mark.parametrize(("group", "verdict"), [("alice", "c"), ("bob", Ambiguity.DEADLOCK)])
async def test_a_call_whose_question_was_held_did_not_ask_the_next_unless_groups_differ(session, group, verdict):
    session.run("ab")
    session.ask("q")
    await session.clock.advance(5)
    session.run("c", group)
    session.ask("r")
    session.ended("b")
    session.ask("s", lambda call: group == "bob")
    await session.clock.advance(0.5)
    assert (session.verdicts["q"], session.verdicts["r"]) == ("a", verdict)


def test_a_waiting_call_of_another_group_stays_a_candidate(session):
    session.waiting("a", "alice")
    session.run("b", "bob")
    session.ask("q")
    assert session.verdicts == {}
    session.ended("a")
    assert session.verdicts == {"q": "b"}


def test_once_the_other_group_has_dropped_out_so_do_the_waiting_calls(session):
    session.waiting("a", "alice")
    session.run("b")
    session.run("c", "bob")
    session.ask("q")
    session.ended("c")
    assert session.verdicts == {"q": "b"}


@pytest.mark.parametrize(("group", "seconds"), [("alice", 3), ("bob", 10)])
async def test_a_cancelled_call_may_have_asked_for_a_few_seconds(session, group, seconds):
    session.cancelled("a", "alice")
    session.run("b", group)
    await session.clock.advance(seconds - 0.1)
    session.ask("q")
    await session.clock.advance(0.2)
    session.ask("r")
    assert session.verdicts == {"q": Ambiguity.CANCELLED, "r": "b"}


def test_a_cancelled_call_that_the_server_has_ended_asks_no_more(session):
    session.cancelled("a", "alice")
    session.ended("a")
    session.run("b")
    session.ask("q")
    assert session.verdicts == {"q": "b"}


def test_cancelling_a_candidate_does_not_hand_its_question_to_the_other(session):
    session.run("ab")
    session.ask("q")
    session.cancelled("a", "alice")
    session.ended("a")
    assert session.verdicts == {"q": Ambiguity.CANCELLED}


async def test_a_question_that_the_server_withdrew_goes_nowhere(session):
    session.run("ab")
    session.ask("q")
    session.withdraw("q")
    session.ended("a")
    await session.clock.advance(60)
    assert session.verdicts == {}
