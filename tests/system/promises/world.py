"""A gateway between a server that does nothing until it is told, and clients that write down all they hear."""

import asyncio
from collections import defaultdict

from tests.support.scripted_clients import META
from tests.system.faults.servers import start_server
from tests.system.promises.story import EXTRA, SECRET, Story, User

CAPABILITIES = {"ann": {"elicitation": {}, "sampling": {}}, "bob": {"elicitation": {}}}
SETTINGS = {
    "timeouts.silence": 10**7,
    "timeouts.question_window": 0.001,
    "sessions.client_idle_timeout": 10**7,
    "sessions.max_per_caller": 100,
    "sessions.max_total": 200,
    "sessions.turn_wait": 0,
}


class World:
    def __init__(self, rig, logs):
        self.rig, self.logs = rig, logs
        self.users, self.stories, self.questions = [], {}, {}
        # What clients got since the last check: (user, the story on whose request it came or None, message).
        self.heard = []
        # The responses to requests that had to be refused.
        self.refusals = []
        self.turns, self.tasks = [], []
        self._answers, self._looked_at = defaultdict(list), 0

    async def start(self, upstream, state):
        self.state = state
        self.server = server = await start_server(upstream)
        self.rig.stack.push_async_callback(server.close)
        server.tools["act"] = self._act
        await self.rig.serve(server.target, SETTINGS | {"sessions.state": state})
        # Between two modern peers the gateway holds nothing, and a repeat is the server's own affair.
        for era in ("legacy", "modern") if server.era == "legacy" else ("legacy",):
            for name, capabilities in CAPABILITIES.items():
                options = {"capabilities": capabilities, "headers": {"Authorization": f"Bearer {SECRET}-{name}-{era}"}}
                client = self.rig.modern(**options) if era == "modern" else await self.rig.legacy(**options)
                self.users.append(user := User(f"{name}-{era}", era, client))
                if era == "legacy":
                    await client.request("logging/setLevel", {"level": "info"})
                    self.spawn(self._read(user, None, await client.stream(), self._take))
        return self

    async def stop(self):
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    def spawn(self, work):
        self.tasks.append(task := asyncio.ensure_future(work))
        return task

    async def _act(self, turn):
        story = self.stories[turn.arguments["tag"]]
        self.turns.append((story, turn))
        await self.report(story, turn)  # opens the stream, and gives a legacy client an event to resume from
        story.turn, story.result = turn, asyncio.get_running_loop().create_future()
        return await story.result

    async def report(self, story, turn):
        params = {"progressToken": turn.params["_meta"]["progressToken"], "progress": 1, "message": story.tag}
        await turn.notify("notifications/progress", params)

    def deliveries(self, question):
        """Every answer to the question that reached the server: a result, or None for an error."""
        if self.server.era == "legacy":
            for item in self.server.received[self._looked_at :]:
                if "id" in item.message and "method" not in item.message:
                    self._answers[item.message["id"]].append(item.message.get("result"))
            self._looked_at = len(self.server.received)
            return self._answers[question.name]
        given = (turn.params.get("inputResponses", {}) for _, turn in self.turns)
        return [answers[question.name] for answers in given if question.name in answers]

    def begin(self, user, request_id):
        story = Story(f"call{len(self.stories)}", user, request_id)
        self.stories[story.tag] = story
        self.follow(story, self.open(story, user), self._take)
        return story

    def open(self, story, user, more=None):
        params = {"name": "act", "arguments": {"tag": story.tag, **EXTRA}, **EXTRA, **(more or {})}
        meta = {"progressToken": story.request_id, **EXTRA} | (
            {f"{META}logLevel": "info"} if user.era == "modern" else {}
        )
        return user.client.open("tools/call", params, request_id=story.request_id, meta=meta)

    def follow(self, story, opening, take=None):
        """Reads one response of the story's client, to its end."""

        async def follow():
            story.stream = await opening
            await self._read(story.user, story, story.stream, take or self._take)

        story.readers.add(task := self.spawn(follow()))
        task.add_done_callback(story.readers.discard)
        task.add_done_callback(lambda _: opening.close())

    async def _read(self, user, story, reply, take):
        try:
            while (message := await reply.next()) is not None:
                self.heard.append((user, story, message))
                take(user, story, message)
        except TimeoutError:
            if story is not None:
                raise
            await self._read(user, story, reply, take)  # a session's own stream may be quiet for long
        finally:
            reply.hang_up()

    def retry(self, story, retry, *, is_repeat=False):
        def take(user, story, message):
            if "method" not in message:
                retry.responses.append(message)
                if not is_repeat:
                    self._take(user, story, message)

        more = {"requestState": retry.state, "inputResponses": retry.answers}
        self.follow(story, self.open(story, story.user, more), take)

    def _take(self, user, story, message):
        method = message.get("method")
        if method == "elicitation/create":
            user.asked[message["id"]] = question = self.questions[message["params"]["message"]]
            question.handle = message["id"]
        elif method == "notifications/cancelled":
            if (question := user.asked.get(message["params"]["requestId"])) is not None:
                question.is_withdrawn = True
        elif method is None and message.get("result", {}).get("resultType") == "input_required":
            story.round = message["result"]
            for key, request in story.round.get("inputRequests", {}).items():
                self.questions[request["params"]["message"]].handle = key
        elif method is None:
            story.ending = message
