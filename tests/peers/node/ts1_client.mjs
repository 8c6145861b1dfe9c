// Plays a script with the official TypeScript client 1.x.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { CreateMessageRequestSchema, ElicitRequestSchema, ListRootsRequestSchema } from "@modelcontextprotocol/sdk/types.js";
import { capabilities, clientInfo, handlers, httpOptions, play, script, stdioOptions } from "./client_script.mjs";

const schemas = {
  "elicitation/create": ElicitRequestSchema,
  "sampling/createMessage": CreateMessageRequestSchema,
  "roots/list": ListRootsRequestSchema,
};
const transport = {
  stdio: () => new StdioClientTransport(stdioOptions),
  sse: () => new SSEClientTransport(new URL(script.url), httpOptions),
  http: () => new StreamableHTTPClientTransport(new URL(script.url), httpOptions),
}[script.transport]();

// This SDK tells only the transport which revision was agreed.
let revision;
const setProtocolVersion = transport.setProtocolVersion?.bind(transport);
transport.setProtocolVersion = (agreed) => {
  revision = agreed;
  setProtocolVersion?.(agreed);
};

const client = new Client(clientInfo, { capabilities });
for (const [method, handler] of handlers) client.setRequestHandler(schemas[method], handler);
await client.connect(transport);
if (script.logLevel) await client.setLoggingLevel(script.logLevel);
await play(client, transport, revision, (params, options) => client.callTool(params, undefined, options));
await transport.terminateSession?.();
await client.close();
