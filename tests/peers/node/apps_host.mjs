// A host with MCP Apps and no forms, on the official client and the official bridge. It runs in a browser.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import {
  AppBridge, getToolUiResourceUri, isToolVisibilityAppOnly, PostMessageTransport, RESOURCE_MIME_TYPE,
} from "@modelcontextprotocol/ext-apps/app-bridge";

const info = { name: "apps-host", version: "1" };
let client, tools;
window.messages = [];
window.links = [];

window.connect = async (url, mode) => {
  const capabilities = { extensions: { "io.modelcontextprotocol/ui": { mimeTypes: [RESOURCE_MIME_TYPE] } } };
  client = new Client(info, { capabilities, versionNegotiation: { mode } });
  await client.connect(new StreamableHTTPClientTransport(new URL(url)));
  ({ tools } = await client.listTools());
  return tools.filter((tool) => !isToolVisibilityAppOnly(tool)).map((tool) => tool.name);
};

async function showApp(uri) {
  const { contents } = await client.readResource({ uri });
  const frame = Object.assign(document.createElement("iframe"), { sandbox: "allow-scripts", width: 560 });
  document.body.append(frame);
  const bridge = new AppBridge(client, info, { serverTools: {}, openLinks: {}, message: { text: {} } });
  bridge.onmessage = async (message) => (messages.push(message), {});
  bridge.onopenlink = async ({ url }) => (links.push(url), {});
  bridge.onsizechange = ({ height }) => (frame.height = height);
  const ready = new Promise((resolve) => (bridge.oninitialized = resolve));
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.srcdoc = contents[0].text;
  await ready;
  return bridge;
}

// Returns what a host gives its model: the result without `_meta`.
window.callAsModel = async (name, args) => {
  const uri = getToolUiResourceUri(tools.find((tool) => tool.name === name));
  const bridge = uri && await showApp(uri);
  await bridge?.sendToolInput({ arguments: args });
  const result = await client.callTool({ name, arguments: args });
  await bridge?.sendToolResult(result);
  const { _meta, ...seen } = result;
  return seen;
};
