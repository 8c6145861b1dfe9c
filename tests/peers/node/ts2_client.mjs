// Plays a script with the official TypeScript client 2.x, pinned to the modern revision unless it may negotiate.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { capabilities, clientInfo, handlers, httpOptions, play, script, stdioOptions } from "./client_script.mjs";

const transport = {
  stdio: () => new StdioClientTransport(stdioOptions),
  http: () => new StreamableHTTPClientTransport(new URL(script.url), httpOptions),
}[script.transport]();

const mode = script.negotiates ? "auto" : { pin: "2026-07-28" };
const client = new Client(clientInfo, { capabilities, versionNegotiation: { mode } });
for (const [method, handler] of handlers) client.setRequestHandler(method, handler);
await client.connect(transport);
const meta = script.logLevel ? { _meta: { "io.modelcontextprotocol/logLevel": script.logLevel } } : {};
const callTool = (params, options) => client.callTool({ ...meta, ...params }, options);
await play(client, transport, client.getNegotiatedProtocolVersion(), callTool);
await client.close();
