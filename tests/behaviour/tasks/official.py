"""The tasks extension for the official Python client 2.x, which has the hooks for it but does not bring it."""

import asyncio
from typing import Any, Literal

import mcp_types as types
from mcp.client.extension import ClientExtension, ResultClaim
from pydantic import ConfigDict

from tests.behaviour.tasks.servers import EXTENSION


class _Open(types.Result):
    model_config = ConfigDict(extra="allow")


class _Created(_Open):
    result_type: Literal["task"] = "task"
    task_id: str


class _TaskRequest(types.Request[dict[str, Any], str]):
    name_param = "taskId"


class TasksExtension(ClientExtension):
    """Polls a task to its result. `answer` is an `async def (params)` for its elicitations."""

    identifier = EXTENSION

    def __init__(self, answer):
        self.answer = answer
        self.statuses = []

    def claims(self):
        return [ResultClaim(result_type="task", model=_Created, resolve=self._follow)]

    async def _follow(self, created, context):
        async def send(method, **params):
            request = _TaskRequest(method=method, params={"taskId": created.task_id, **params})
            return (await context.session.send_request(request, _Open)).model_dump(by_alias=True, exclude_none=True)

        while True:
            task = await send("tasks/get")
            self.statuses.append(task["status"])
            if task["status"] == "completed":
                return types.CallToolResult.model_validate(task["result"])
            assert task["status"] in ("working", "input_required"), task
            for key, request in task.get("inputRequests", {}).items():
                await send("tasks/update", inputResponses={key: await self.answer(request["params"])})
            await asyncio.sleep(0.05)
