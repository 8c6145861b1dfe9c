"""What a server, a client or the clock can do next.

A move does not wait for its effect, so that several can race. It leaves in `owed` what must then come about.
"""

import contextlib

from tests.support.scripted_server import form, text
from tests.system.promises.story import EXTRA, SECRET, Question, Retry

MAX_CALLS_AT_ONCE = 6
PARK_SECONDS = 600


class Moves:
    def __init__(self, world, rng):
        self.world, self.rng = world, rng
        self.owed = []
        self.had_death = False

    def possible(self, *, alone):
        """(weight, move, arguments) of each move that can be made now. Only some may race with others."""
        stories = list(self.world.stories.values())
        if alone:
            if sum(story.is_awaited and not story.is_hurt for story in stories) < MAX_CALLS_AT_ONCE:
                yield 12, self.call, ()
            yield 1, self.expire, ()
        for story in stories[-2 * MAX_CALLS_AT_ONCE :]:
            is_modern = story.user.era == "modern"
            if story.is_working and len(story.questions) < 6:
                yield 5, self.ask, (story,)
                yield 0.3, self.ask_undeclared, (story,)
            if story.is_working:
                yield 1, self.talk, (story,)
                yield 1, self.finish, (story,)
            if story.is_working or (story.is_awaited and story.turn and self.world.server.transport == "stdio"):
                yield 0.4, self.die, (story,)
            if self._answerable(story):
                yield 6, self.answer, (story,)
                yield 1, self.answer_as_another, (story,)
            if any(question.given for question in story.questions):
                yield 0.7, self.repeat, (story,)
                yield 0.5, self.change_answer, (story,)
            if story.is_awaited and story.readers:
                yield 0.5, self.hang_up, (story,)
                if not is_modern:
                    yield 0.4, self.cancel, (story,)

    def _owe(self, story, what, condition):
        """Unless a fault gets in the way."""
        self._owe_anyway(story, what, lambda: story.is_hurt or story.is_finished or condition())

    def _owe_anyway(self, story, what, condition):
        self.owed.append((f"{story}: {what}", condition))

    def _answerable(self, story):
        if story.user.era == "legacy":
            return [question for question in story.questions if question.handle is not None and not question.given]
        requests = story.round.get("inputRequests", {}) if story.round else {}
        return [self.world.questions[request["params"]["message"]] for request in requests.values()]

    async def call(self):
        user = self.rng.choice(self.world.users)
        taken = [story.request_id for story in self.world.stories.values() if story.user is user]
        story = self.world.begin(user, 1 if user.era == "modern" else len(taken))

        def has_begun():
            if story.ending is not None and story.turn is None:
                story.is_hurt = self.had_death  # it was sent to a process whose death was not yet known
            return story.ending is not None or (story.is_working and story.stream and story.stream.messages)

        self._owe_anyway(story, "the call reaches the server", has_begun)

    def _new_question(self, story):
        question = Question(f"{story.tag}/{len(story.questions)}", story)
        self.world.questions[question.name] = question
        story.questions.append(question)
        return question

    async def _put(self, story, requests, *, on_get=False):
        if self.world.server.era == "modern":
            state = f"{SECRET}-{next(iter(requests))}"
            story.result.set_result({"resultType": "input_required", "inputRequests": requests, "requestState": state})
            return
        for name, request in requests.items():
            with contextlib.suppress(ConnectionError):
                await (story.turn.session if on_get else story.turn).send({"id": name, **request})

    async def ask(self, story):
        questions = [self._new_question(story) for _ in range(self.rng.choice([1, 1, 2]))]
        requests = {q.name: {"method": "elicitation/create", "params": form(q.name) | EXTRA} for q in questions}
        await self._put(story, requests, on_get=self.rng.random() < 0.4 and self._may_ask_loosely(story))
        self._owe(story, "the client is asked", lambda: story.round or all(q.handle is not None for q in questions))

    def _may_ask_loosely(self, story):
        """Beside another call of its conversation, such a question would rightly be held or refused."""
        others = [other for other in self.world.stories.values() if other.user is story.user and other is not story]
        is_exact = self.world.state == "none" or story.user.era == "legacy"
        return is_exact or all(other.ending and not other.is_hurt for other in others)

    async def ask_undeclared(self, story):
        if "sampling" in story.user.client.capabilities or story.user.era == self.world.server.era:
            return
        question = self._new_question(story)
        params = {"messages": [], "maxTokens": 1, "systemPrompt": question.name}
        await self._put(story, {question.name: {"method": "sampling/createMessage", "params": params}})
        if self.world.server.era == "modern":
            story.is_hurt = True
            self._owe_anyway(story, "the call fails", lambda: not story.is_awaited)
        else:
            self._owe(story, "the server is refused", lambda: self.world.deliveries(question))

    async def talk(self, story):
        with contextlib.suppress(ConnectionError):
            await self.world.report(story, story.turn)
            await story.turn.notify("notifications/message", {"level": "info", "data": story.tag})

    async def finish(self, story):
        story.is_finished = True
        story.result.set_result(text(story.tag) | EXTRA)
        self._owe_anyway(story, "the client gets a response", lambda: not story.readers)

    async def die(self, story):
        server, turn = self.world.server, story.turn
        self.had_death = True
        victims = [story]
        if server.transport != "http" or (server.era == "legacy" and self.rng.random() < 0.5):
            victims = [
                other for other in self.world.stories.values() if other.turn and other.turn.session is turn.session
            ]
            if server.transport == "http" and server.sessions.pop(turn.session.id, None):
                turn.session.stream_ends.set()
        for victim in victims:
            victim.is_hurt = True
            was_working = victim.is_working
            if server.transport != "http" or (was_working and victim.turn.request.transport):
                victim.turn.drop()
            if was_working:
                victim.result.cancel()
                self._owe_anyway(victim, "the open request ends", lambda victim=victim: not victim.readers)

    def _word(self, question, word="yes"):
        return {"action": "accept", "content": {"answer": f"{SECRET}-{word}-{question.name}"}, **EXTRA}

    async def answer(self, story):
        world, questions = self.world, self._answerable(story)
        questions = self.rng.sample(questions, self.rng.randint(1, len(questions)))
        for question in questions:
            question.given = question.given or self.rng.choice([self._word(question)] * 3 + [{"action": "decline"}])
        copies = self.rng.choice([1, 1, 2])
        if story.user.era == "modern":
            retry = Retry(story.round["requestState"], {q.handle: q.given for q in questions}, questions)
            story.retries.append(retry)
            story.round = None
            for copy in range(copies):
                world.retry(story, retry, is_repeat=copy > 0)
        else:
            for question in questions * copies:
                self._post(story, story.user.client.answer({"id": question.handle}, question.given))
        if world.server.era == "legacy":
            self._owe(story, "the server gets the answers", lambda: all(map(world.deliveries, questions)))
        elif all(question.given for question in story.questions):
            turn = story.turn
            self._owe(story, "the server gets its retry", lambda: story.turn is not turn)

    def _post(self, story, request):
        self._owe_anyway(story, "the POST ends", self.world.spawn(request).done)

    async def repeat(self, story):
        if story.user.era == "modern":
            self.world.retry(story, self.rng.choice(story.retries), is_repeat=True)
        else:
            question = self.rng.choice([question for question in story.questions if question.given])
            self._post(story, story.user.client.answer({"id": question.handle}, question.given))

    async def change_answer(self, story):
        if not (spent := [q for q in story.questions if q.given and self.world.deliveries(q)]):
            return
        question = self.rng.choice(spent)
        if story.user.era == "legacy":
            self._post(story, story.user.client.answer({"id": question.handle}, self._word(question, "changed")))
            return
        retry = next(retry for retry in story.retries if question in retry.questions)
        if self.world.deliveries(question) == [question.given]:
            self._retry_in_vain(story, story.user, retry.state, {question.handle: self._word(question, "changed")})

    async def answer_as_another(self, story):
        other = next(user for user in self.world.users if user.era == story.user.era and user is not story.user)
        question = self._answerable(story)[0]
        if other.era == "modern":
            answers = {question.handle: self._word(question, "other")}
            self._retry_in_vain(story, other, story.round["requestState"], answers)
        else:  # with the server's own id, which the other session never uses
            self._post(story, other.client.answer({"id": question.name}, self._word(question, "other")))

    def _retry_in_vain(self, story, user, state, answers):
        async def send():
            reply = await self.world.open(story, user, {"requestState": state, "inputResponses": answers})
            self.world.refusals.append((await reply.end()).messages[-1])

        self._post(story, send())

    async def hang_up(self, story):
        for reader in list(story.readers):
            reader.cancel()
        if story.user.era == "modern":
            story.has_left = story.is_hurt = True
        else:
            # A legacy call goes on, and its client comes back for what it missed.
            story.last_event_id = story.stream.last_event_id or story.last_event_id
            self.world.follow(story, story.user.client.stream(story.last_event_id))
            stream = story.stream
            self._owe_anyway(story, "the stream is resumed", lambda: story.stream is not stream)

    async def cancel(self, story):
        story.has_left = story.is_hurt = True
        self._post(story, story.user.client.notify("notifications/cancelled", {"requestId": story.request_id}))
        self._owe_anyway(story, "the cancelled call's stream ends", lambda: not story.readers)

    async def expire(self):
        world = self.world
        for story in world.stories.values():
            waiting = [q for q in story.questions if q.handle is not None and not q.given and not q.is_withdrawn]
            if waiting and world.server.era == "legacy":
                is_sound = not story.is_hurt and not story.is_finished
                self._owe_anyway(
                    story,
                    "the server is released",
                    lambda qs=waiting, owed=is_sound: not owed or all(map(world.deliveries, qs)),
                )
            elif waiting:
                self._owe_anyway(story, "the call expires", lambda story=story: not story.is_awaited)
            # An answer that has only just arrived may still count as late.
            story.is_hurt = story.is_hurt or (bool(story.questions) and story.is_awaited)
        await world.rig.clock.advance(PARK_SECONDS + 1)

    async def wind_down(self):
        """Plays every call that somebody waits for toward its end, and says whether all have ended."""
        for story in self.world.stories.values():
            if story.is_working:
                await self.finish(story)
            elif story.is_awaited and self._answerable(story):
                await self.answer(story)
        return not any(story.is_awaited or story.readers for story in self.world.stories.values())
