// A 2025-11-25 server with core tasks, on the official SDK 1.x, with the tools that the tasks-* scenarios call.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { InMemoryTaskMessageQueue, InMemoryTaskStore } from "@modelcontextprotocol/sdk/experimental/tasks";
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";

const sessions = new Map();
const says = (text) => ({ content: [{ type: "text", text }] });
const form = (message) => ({
  method: "elicitation/create",
  params: {
    message,
    requestedSchema: { type: "object", properties: { name: { type: "string" }, confirm: { type: "boolean" } } },
  },
});

// `before` runs in the call itself, and `run` in its task, if it has one.
const tools = {
  greet: { run: ({ name }) => says(`Hello, ${name}!`) },
  slow_compute: { support: "optional", run: ({ seconds = 0 }) => sleep(seconds * 1000, says("Computed.")) },
  failing_job: { support: "required", run: () => sleep(200, { ...says("The job failed."), isError: true }) },
  protocol_error_job: {
    support: "optional",
    run: () => {
      throw new Error("The job broke.");
    },
  },
  confirm_delete: {
    support: "optional",
    run: async ({ filename }, ask) => says(`${filename}: ${(await ask(form(`Delete ${filename}?`))).action}`),
  },
  multi_input: {
    support: "optional",
    run: async (_, ask) => says(JSON.stringify(await Promise.all([ask(form("Your name?")), ask(form("Sure?"))]))),
  },
  test_tool_with_task: {
    support: "required",
    before: async (ask) => (await ask(form("Your name?"))).content,
    run: ({ name }) => says(`Hello, ${name}!`),
  },
};

async function callTool({ params }, extra) {
  const tool = tools[params.name];
  if (tool.support === (params.task ? undefined : "required")) {
    throw new types.McpError(types.ErrorCode.MethodNotFound, "This tool's task support does not allow that.");
  }
  const asker = (options) => (question) => extra.sendRequest(question, types.ElicitResultSchema, options);
  const given = { ...params.arguments, ...(await tool.before?.(asker())) };
  if (!params.task) return tool.run(given, asker());

  const store = extra.taskStore;
  const task = await store.createTask({ ttl: params.task.ttl, pollInterval: 100 });
  Promise.resolve()
    .then(() => tool.run(given, asker({ relatedTask: { taskId: task.taskId } })))
    .then(
      (result) => store.storeTaskResult(task.taskId, result.isError ? "failed" : "completed", result),
      (error) => store.updateTaskStatus(task.taskId, "failed", error.message),
    )
    .catch(() => {}); // the task was cancelled meanwhile
  return { task };
}

async function newTransport() {
  const server = new Server(
    { name: "tasks-fixture", version: "1.0.0" },
    {
      capabilities: { tools: {}, tasks: { list: {}, cancel: {}, requests: { tools: { call: {} } } } },
      taskStore: new InMemoryTaskStore(),
      taskMessageQueue: new InMemoryTaskMessageQueue(),
    },
  );
  server.setRequestHandler(types.ListToolsRequestSchema, () => ({
    tools: Object.entries(tools).map(([name, { support = "forbidden" }]) => ({
      name,
      inputSchema: { type: "object" },
      execution: { taskSupport: support },
    })),
  }));
  server.setRequestHandler(types.CallToolRequestSchema, callTool);
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, transport),
    onsessionclosed: (id) => sessions.delete(id),
  });
  await server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const id = request.headers["mcp-session-id"];
  const transport = id ? sessions.get(id) : await newTransport();
  if (transport) await transport.handleRequest(request, response);
  else response.writeHead(404).end();
}).listen(Number(process.argv[2]), "127.0.0.1");
