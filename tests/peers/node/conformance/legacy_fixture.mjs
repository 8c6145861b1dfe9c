// A legacy-only server, on the TypeScript SDK 1.x, that offers what the 2026-07-28 scenarios call.
// It knows nothing of input_required or requestState: it asks with real requests in the middle of a call.
// Usage: node legacy_fixture.mjs PORT
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { Server } from "@modelcontextprotocol/sdk/server/index.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import * as types from "@modelcontextprotocol/sdk/types.js";
import * as offerings from "./offerings.mjs";

const { describe, form, listOf, object, sampling, says, string, text, tool, userSays } = offerings;
const RESOURCE_NOT_FOUND = -32002;
const ANSWER_SCHEMAS = {
  "elicitation/create": types.ElicitResultSchema,
  "sampling/createMessage": types.CreateMessageResultSchema,
};

const sessions = new Map();
const tellAll = (send) => Promise.allSettled([...sessions.values()].map(({ server }) => send(server)));

const askName = form("Your name?", object({ name: string }));
const askToConfirm = form("Go ahead?", object({ ok: { type: "boolean" } }));
const asking = (description, question) => tool(description, async (_, call) => says(describe(await call.ask(question))));
const sampler = tool("Asks the client's model", async (_, call) =>
  says((await call.ask(sampling("Name a capital city."))).content.text),
);

const tools = {
  ...offerings.tools,
  // The suite wants the key "user_name" and answers with the field "name". A legacy request has no key; the
  // gateway takes it from a form's only field. The field is optional so that the suite's answer is a valid one.
  test_input_required_result_elicitation: asking("Asks for a name", form("Your name?", object({ user_name: string }, []))),
  test_input_required_result_tampered_state: asking("Asks to confirm", askToConfirm),
  test_streaming_elicitation: asking("Asks for a name", askName),
  test_input_required_result_sampling: sampler,
  test_missing_capability: sampler,
  test_input_required_result_list_roots: tool("Asks for the roots", async (_, call) =>
    says(JSON.stringify((await call.server.listRoots()).roots)),
  ),
  test_input_required_result_request_state: tool("Asks to confirm, then goes on", async (_, call) =>
    says(`state-ok: ${describe(await call.ask(askToConfirm))}`),
  ),
  test_input_required_result_multiple_inputs: tool("Asks three things at once", async (_, call) => {
    const answers = await Promise.all([call.ask(askName), call.ask(sampling("Say hello.")), call.server.listRoots()]);
    return says(JSON.stringify(answers));
  }),
  test_input_required_result_multi_round: tool("Asks twice", async (_, call) => {
    const name = await call.ask(askName);
    const color = await call.ask(form("Your colour?", object({ color: string })));
    return says(`${describe(name)}; ${describe(color)}`);
  }),
  test_input_required_result_capabilities: tool("Asks only what the client can answer", async (_, call) => {
    const declared = call.server.getClientCapabilities();
    const questions = [declared.elicitation && askName, declared.sampling && sampling("Say hello.")].filter(Boolean);
    return says(JSON.stringify(await Promise.all(questions.map(call.ask))));
  }),
  test_logging_tool: tool("Logs, whether or not a level was set", async (_, call) => {
    await call.log("error", "A line that a modern client gets only on request.");
    return says("Logged.");
  }),
  test_trigger_tool_change: tool("Adds a tool", async () => {
    tools[`added_${Object.keys(tools).length}`] = tools.test_simple_text;
    await tellAll((server) => server.sendToolListChanged());
    return says("Added.");
  }),
  test_trigger_prompt_change: tool("Adds a prompt", async () => {
    prompts[`added_${Object.keys(prompts).length}`] = prompts.test_simple_prompt;
    await tellAll((server) => server.sendPromptListChanged());
    return says("Added.");
  }),
  mirrored_argument: tool(
    "Has an argument that modern clients mirror in a header",
    ({ region }) => says(region),
    object({ region: { ...string, "x-mcp-header": "Region" } }),
  ),
};

const prompts = {
  ...offerings.prompts,
  test_input_required_result_prompt: {
    description: "Asks for its context",
    run: async (_, call) => userSays(text(describe(await call.ask(form("Which context?", object({ context: string })))))),
  },
};

function newServer() {
  const server = new Server({ name: "legacy-fixture", version: "1.0.0" }, { capabilities: offerings.capabilities });
  const runFrom = (table) => (request, extra) => {
    const { name, arguments: given = {} } = request.params;
    if (!Object.hasOwn(table, name)) throw new types.McpError(types.ErrorCode.InvalidParams, `Unknown name: ${name}`);
    return table[name].run(given, {
      server,
      ask: (question) => extra.sendRequest(question, ANSWER_SCHEMAS[question.method]),
      log: (level, data) => extra.sendNotification({ method: "notifications/message", params: { level, data } }),
      progress: offerings.progressReporter(request.params, extra.sendNotification),
    });
  };
  server.setRequestHandler(types.ListToolsRequestSchema, () => ({ tools: listOf(tools) }));
  server.setRequestHandler(types.CallToolRequestSchema, runFrom(tools));
  server.setRequestHandler(types.ListPromptsRequestSchema, () => ({ prompts: listOf(prompts) }));
  server.setRequestHandler(types.GetPromptRequestSchema, runFrom(prompts));
  server.setRequestHandler(types.ListResourcesRequestSchema, () => ({ resources: offerings.resources }));
  server.setRequestHandler(types.ListResourceTemplatesRequestSchema, () => ({
    resourceTemplates: offerings.resourceTemplates,
  }));
  server.setRequestHandler(types.ReadResourceRequestSchema, ({ params }) => {
    const result = offerings.readResource(params.uri);
    if (!result) throw new types.McpError(RESOURCE_NOT_FOUND, "Resource not found");
    return result;
  });
  // No resource here ever changes, so there is nothing to remember.
  server.setRequestHandler(types.SubscribeRequestSchema, () => ({}));
  server.setRequestHandler(types.UnsubscribeRequestSchema, () => ({}));
  server.setRequestHandler(types.CompleteRequestSchema, ({ params }) => offerings.complete(params));
  return server;
}

/** A transport that becomes a session if its first request is initialize, and refuses any other. */
async function newTransport() {
  const server = newServer();
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (id) => sessions.set(id, { server, transport }),
    onsessionclosed: (id) => sessions.delete(id),
  });
  await server.connect(transport);
  return transport;
}

createServer(async (request, response) => {
  const id = request.headers["mcp-session-id"];
  const transport = id ? sessions.get(id)?.transport : await newTransport();
  if (transport) await transport.handleRequest(request, response);
  else response.writeHead(404).end();
}).listen(Number(process.argv[2]), "127.0.0.1");
