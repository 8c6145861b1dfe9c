"""Does what a model would, through an agent framework's MCP client: calls a tool, and then awaits its review.

Usage: reviewing_agent.py openai-agents|pydantic-ai LABEL URL|COMMAND... It prints each text that the model would get.
"""

import asyncio
import contextlib
import json
import os
import re
import sys

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}


@contextlib.asynccontextmanager
async def openai_agents(target):
    from agents.mcp import MCPServerStdio, MCPServerStreamableHttp

    if target[0].startswith("http"):
        server = MCPServerStreamableHttp({"url": target[0]}, client_session_timeout_seconds=60)
    else:
        command = {"command": target[0], "args": target[1:], "env": dict(os.environ)}
        server = MCPServerStdio(command, client_session_timeout_seconds=60)

    async def call(name, arguments):
        return "\n".join(block.text for block in (await server.call_tool(name, arguments)).content)

    async with server:
        yield [tool.name for tool in await server.list_tools()], call


@contextlib.asynccontextmanager
async def pydantic_ai(target):
    from pydantic_ai import ModelRetry
    from pydantic_ai.mcp import MCPToolset

    async def call(name, arguments):
        try:
            return str(await toolset.direct_call_tool(name, arguments))
        except ModelRetry as retry:
            return retry.message

    async with MCPToolset(target[0]) as toolset:
        yield [tool.name for tool in await toolset.list_tools()], call


async def main(framework, label, *target):
    async with {"openai-agents": openai_agents, "pydantic-ai": pydantic_ai}[framework](list(target)) as (tools, call):
        assert "await_review" in tools, tools
        step = "ask", {"label": label}
        while True:
            print(json.dumps(text := await call(*step)), flush=True)
            if "human_input_required" not in text:
                return
            step = "await_review", {"case_id": re.search(r"review_[\w-]{20,}", text)[0]}


asyncio.run(main(*sys.argv[1:]))
