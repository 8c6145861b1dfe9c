"""The one tool of every server. Its arguments say what to do, and which fault to commit."""

import asyncio

from aiohttp import web

from benchmarks.soak.ledger import TAG
from tests.support.scripted_server import form, text
from tests.system.faults.servers import frame_for


class Tool:
    """It also stands in for the server's `received` list, so that it sees every answer and keeps no message."""

    def __init__(self, server, ledger):
        self._server, self._ledger = server, ledger
        server.tools["work"] = self._work
        server.received = self

    def append(self, received):
        message = received.message
        answers = [message["result"]] if "result" in message else []
        for answer in [*answers, *message.get("params", {}).get("inputResponses", {}).values()]:
            if answer.get("action") == "accept":
                self._ledger.delivered[answer.get("content", {}).get("answer")] += 1

    async def _work(self, turn):
        plan, state = turn.arguments, turn.params.get("requestState")
        tag, fault = plan["tag"], plan["server_fault"]
        self._ledger.runs[tag, state] += 1
        self._check_user(turn, plan)
        try:
            if plan["talks"]:
                token = turn.params["_meta"]["progressToken"]
                await turn.notify("notifications/progress", {"progressToken": token, "progress": 1, "message": tag})
                await turn.notify("notifications/message", {"level": "info", "data": tag})
            if self._server.era == "legacy":
                for _ in range(plan["questions"]):
                    if not await self._ask(turn, plan):
                        return text(tag, isError=True)
            else:
                if state is not None:
                    self._check_answer(tag, turn.params["inputResponses"]["answer"])
                if (asked := int(state or 0)) < plan["questions"]:
                    requests = {"answer": {"method": "elicitation/create", "params": form(tag)}}
                    return {"resultType": "input_required", "inputRequests": requests, "requestState": str(asked + 1)}
            await asyncio.sleep(plan["seconds"])
            if fault is not None and (response := await self._commit(fault, turn)) is not None:
                return response
        except ConnectionError:
            raise asyncio.CancelledError from None  # the gateway has hung up
        return text(tag, structuredContent={"number": plan["number"], "padding": "x" * plan["size"]})

    def _check_user(self, turn, plan):
        user = plan["user"]
        if turn.session is not None and turn.session.state.setdefault("user", user) != user:
            self._ledger.misrouted.append(f"{plan['tag']} ran in the session of another user")
        if turn.request is not None and not turn.request.headers["Authorization"].endswith(user):
            self._ledger.misrouted.append(f"{plan['tag']} came with the credentials of another user")

    def _check_answer(self, tag, answer):
        if answer["action"] == "accept" and TAG.search(answer["content"]["answer"].encode())[0].decode() != tag:
            self._ledger.misrouted.append(f"{tag} got the answer {answer}")

    async def _ask(self, turn, plan):
        if plan["server_fault"] == "dies with a question open":
            asyncio.get_running_loop().call_later(0.02, _drop_if_open, turn, asyncio.current_task())
        on_get = plan["on_get"] and turn.session.stream is not None
        answer = (await turn.ask("elicitation/create", form(plan["tag"]), on_get=on_get)).get("result")
        if answer is not None:
            self._check_answer(plan["tag"], answer)
        return answer is not None and answer["action"] == "accept"

    async def _commit(self, fault, turn):
        if fault == "writes noise":
            await turn.write(frame_for(turn, b"Still working"))
            return None
        if fault == "loses its session" and turn.request is not None and turn.session is not None:
            self._server.sessions.pop(turn.session.id, None)
            turn.session.stream_ends.set()
            return None
        if fault == "answers 500" and turn.request is not None and turn.stream is None:
            return web.Response(status=500)
        if fault == "writes half a message":
            await turn.write(frame_for(turn, b'{"jsonrpc":"2.0","id":'))
        elif fault != "goes silent":
            turn.drop()
        return await asyncio.Event().wait()


def _drop_if_open(turn, task):
    if not task.done() and (turn.request is None or turn.request.transport is not None):
        turn.drop()
