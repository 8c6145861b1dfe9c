"""Runs an agent of openai-agents or pydantic-ai, with a scripted model that makes the given tool calls.

Each line of standard input is a run: {"framework", "address", "headers", "calls"}. Each line of standard output has
what the model was shown in that run: the instructions, the tools and each call's result.
"""

import asyncio
import json
import os
import sys

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "FASTMCP_CHECK_FOR_UPDATES": "off", "PYDANTIC_AI_NO_BANNER": "1"}

import agents
import agents.mcp
import agents.testing
import pydantic_ai
import pydantic_core
from fastmcp.client.transports import StdioTransport
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.function import FunctionModel


async def openai_agents(address, headers, calls):
    if isinstance(address, str):
        server = agents.mcp.MCPServerStreamableHttp(
            {"url": address, "headers": headers}, client_session_timeout_seconds=60
        )
    else:
        server = agents.mcp.MCPServerStdio(
            {"command": address[0], "args": address[1:]}, client_session_timeout_seconds=60
        )
    steps = [[agents.testing.function_call(**call, call_id=str(number))] for number, call in enumerate(calls)]
    model = agents.testing.ScriptedModel([*steps, [agents.testing.assistant_message("Done")]])
    async with server:
        await agents.Runner.run(agents.Agent("agent", model=model, mcp_servers=[server]), "Go", max_turns=50)
    last = model.calls[-1]
    return {
        "instructions": last.system_instructions,
        "tools": [[tool.name, tool.description, tool.params_json_schema] for tool in last.tools],
        "results": [item["output"] for item in last.input if item.get("type") == "function_call_output"],
    }


async def pydantic_agent(address, headers, calls):
    shown, left = {"results": []}, iter(calls)

    def model(messages, info):
        shown["instructions"] = info.instructions
        shown["tools"] = [[tool.name, tool.description, tool.parameters_json_schema] for tool in info.function_tools]
        shown["results"] += [[part.part_kind, part.content] for part in messages[-1].parts if len(messages) > 1]
        call = next(left, None)
        part = pydantic_ai.ToolCallPart(call["name"], call["arguments"]) if call else pydantic_ai.TextPart("Done")
        return pydantic_ai.ModelResponse([part])

    if isinstance(address, str):
        toolset = MCPToolset(address, id="server", headers=headers, include_instructions=True, init_timeout=60)
    else:
        transport = StdioTransport(address[0], address[1:], keep_alive=False)
        toolset = MCPToolset(transport, id="server", include_instructions=True, init_timeout=60)
    await pydantic_ai.Agent(FunctionModel(model), toolsets=[toolset], retries=5).run("Go")
    return shown


for line in sys.stdin:
    run = json.loads(line)
    play = {"openai-agents": openai_agents, "pydantic-ai": pydantic_agent}[run.pop("framework")]
    try:
        shown = asyncio.run(play(**run))
    except Exception as error:
        shown = {"failed": repr(error)}
    print(pydantic_core.to_json(shown, bytes_mode="base64").decode(), flush=True)
