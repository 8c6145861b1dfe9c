// A server on the TypeScript SDK 1.x with one event store for all sessions. Its tools are those of legacy_server.py.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

const events = [];
const eventStore = {
  storeEvent: async (stream, message) => String(events.push({ stream, message })),
  async replayEventsAfter(lastId, { send }) {
    const { stream } = events[Number(lastId) - 1];
    for (let index = Number(lastId); index < events.length; index++) {
      const event = events[index];
      if (event.stream === stream && event.message.jsonrpc) await send(String(index + 1), event.message);
    }
    return stream;
  },
};

async function openSession(sessions) {
  const mcp = new McpServer({ name: "ts1-peer", version: "1" });
  const inputSchema = { label: z.string(), related: z.boolean().default(true) };
  mcp.registerTool("ask", { inputSchema }, async ({ label, related }, extra) => {
    const requestedSchema = { type: "object", properties: { answer: { type: "string" } } };
    const options = related ? { relatedRequestId: extra.requestId } : {};
    const { content } = await mcp.server.elicitInput({ message: `Question for ${label}`, requestedSchema }, options);
    return { content: [{ type: "text", text: `${label}: ${content.answer}` }] };
  });
  const onsessioninitialized = (id) => sessions.set(id, transport);
  const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: randomUUID, eventStore, onsessioninitialized });
  await mcp.connect(transport);
  return transport;
}

const sessions = new Map();
createServer(async (request, response) => {
  const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await openSession(sessions));
  await transport.handleRequest(request, response);
}).listen(Number(process.argv[2]), "127.0.0.1");
