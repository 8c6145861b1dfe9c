"""Calls a tool as a task with the official Python client 1.x, accepts its questions, and prints what it saw."""

import asyncio
import json
import sys

from mcp import ClientSession, types
from mcp.client.streamable_http import streamable_http_client


async def main(url, tool):
    questions, statuses = [], []

    async def elicit(_context, params):
        questions.append(params.model_dump(mode="json", by_alias=True, exclude_none=True))
        return types.ElicitResult(action="accept")

    async with (
        streamable_http_client(url) as (read, write, _),
        ClientSession(read, write, elicitation_callback=elicit) as session,
    ):
        await session.initialize()
        task_id = (await session.experimental.call_tool_as_task(tool, {})).task.taskId
        async for task in session.experimental.poll_task(task_id):
            statuses.append(task.status)
            if task.status == "input_required":
                break
        result = await session.experimental.get_task_result(task_id, types.CallToolResult)
        statuses += [task.status for task in (await session.experimental.list_tasks()).tasks]
    json.dump({"questions": questions, "statuses": statuses, "text": result.content[0].text}, sys.stdout)


asyncio.run(main(*sys.argv[1:]))
