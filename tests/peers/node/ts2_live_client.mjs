// The official TypeScript client 2.x, kept connected. Each line of input names one of its methods, and gets one line back.
import { createInterface } from "node:readline";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { name, url, headers, command } = JSON.parse(process.argv[2]);
const transport = url
  ? new StreamableHTTPClientTransport(new URL(url), { requestInit: { headers } })
  : new StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env });
const client = new Client({ name, version: "1" }, { versionNegotiation: { mode: "auto" } });
await client.connect(transport);
console.log(JSON.stringify(client.getNegotiatedProtocolVersion()));
for await (const line of createInterface({ input: process.stdin })) {
  const [method, params] = JSON.parse(line);
  console.log(JSON.stringify(await client[method](params)));
}
await client.close();
