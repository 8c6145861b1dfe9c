// A server on the TypeScript SDK 1.x whose questions and log lines name no call. With a port it speaks HTTP, else stdio.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

const text = (value) => ({ content: [{ type: "text", text: String(value) }] });

function newServer() {
  const mcp = new McpServer({ name: "ts1-questions", version: "1" }, { capabilities: { logging: {} } });
  const requestedSchema = { type: "object", properties: { answer: { type: "string" } } };
  let release, running = 0, refunds = 0;
  const released = new Promise((resolve) => (release = resolve));
  const until = async (count) => {
    while (running < count) await sleep(5);
  };
  // It asks `after` seconds after `among` calls of this tool and of `write` have started.
  const inputSchema = { label: z.string(), after: z.number().default(0), among: z.number().default(0) };
  mcp.registerTool("approve", { inputSchema }, async ({ label, after, among }) => {
    running++;
    await until(among);
    await sleep(1000 * after);
    const { action, content } = await mcp.server.elicitInput({ message: label, requestedSchema });
    return text(`${label}: ${content?.answer ?? action}`);
  });
  // It gives up on its question as the SDK does after 60 s, only sooner.
  mcp.registerTool("refund", {}, async () => {
    const { action } = await mcp.server.elicitInput({ message: "Refund?", requestedSchema }, { timeout: 800 });
    return text(`refunds: ${action === "accept" ? ++refunds : refunds}`);
  });
  // It ends only when `release` is called, even if it is cancelled.
  mcp.registerTool("write", {}, async () => {
    running++;
    await released;
    return text("written");
  });
  mcp.registerTool("started", { inputSchema: { count: z.number() } }, ({ count }) => until(count).then(() => text(count)));
  mcp.registerTool("release", {}, () => (release(), text("released")));
  mcp.registerTool("log", {}, async () => {
    for (let line = 0; line < 5; line++) await mcp.sendLoggingMessage({ level: "info", data: line });
    return text("logged");
  });
  return mcp;
}

const sessions = new Map();

async function openSession() {
  const onsessioninitialized = (id) => sessions.set(id, transport);
  const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: randomUUID, onsessioninitialized });
  await newServer().connect(transport);
  return transport;
}

if (process.argv[2] === undefined) {
  process.stdout.setMaxListeners(0);
  await newServer().connect(new StdioServerTransport());
} else {
  createServer(async (request, response) => {
    const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await openSession());
    await transport.handleRequest(request, response);
  }).listen(Number(process.argv[2]), "127.0.0.1");
}
