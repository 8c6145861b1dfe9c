// A modern-only server, on the TypeScript SDK 2.x, that offers what the 2025-11-25 scenarios call.
// It has no sessions and sends no requests: it asks with input_required results.
// Usage: node modern_fixture.mjs PORT
import { createServer } from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { toNodeHandler } from "@modelcontextprotocol/node";
import {
  createMcpHandler,
  inputRequired,
  INVALID_PARAMS,
  ProtocolError,
  ResourceNotFoundError,
  Server,
} from "@modelcontextprotocol/server";
import * as offerings from "./offerings.mjs";

const { describe, form, listOf, object, prompts, sampling, says, string, tool } = offerings;

const titled = (...titles) => titles.map((title, index) => ({ const: `value${index + 1}`, title }));
const untitled = { ...string, enum: ["option1", "option2", "option3"] };
const askingForm = (description, properties) =>
  tool(description, (_, call) => call.ask(form(description, object(properties, [])), (answer) => says(describe(answer))));

const tools = {
  ...offerings.tools,
  test_tool_with_logging: tool("Logs three lines", async (_, call) => {
    for (const line of ["Starting", "Working", "Done"]) {
      await call.log("info", line);
      await sleep(50);
    }
    return says("Logged.");
  }),
  test_sampling: tool(
    "Asks the client's model",
    ({ prompt }, call) => call.ask(sampling(prompt), (answer) => says(`The model said: ${answer.content.text}`)),
    object({ prompt: string }),
  ),
  test_elicitation: tool(
    "Asks who the user is",
    ({ message }, call) =>
      call.ask(form(message, object({ username: string, email: string })), (answer) => says(describe(answer))),
    object({ message: string }),
  ),
  test_elicitation_sep1034_defaults: askingForm("A form with a default of each type", {
    name: { ...string, default: "John Doe" },
    age: { type: "integer", default: 30 },
    score: { type: "number", default: 95.5 },
    status: { ...string, enum: ["active", "inactive", "pending"], default: "active" },
    verified: { type: "boolean", default: true },
  }),
  test_elicitation_sep1330_enums: askingForm("A form with each kind of choice", {
    untitledSingle: untitled,
    titledSingle: { ...string, oneOf: titled("Red", "Green", "Blue") },
    legacyEnum: { ...string, enum: ["opt1", "opt2", "opt3"], enumNames: ["Small", "Medium", "Large"] },
    untitledMulti: { type: "array", items: untitled },
    titledMulti: { type: "array", items: { anyOf: titled("Salt", "Pepper", "Lemon") } },
  }),
};

const runFrom = (table) => (request, { mcpReq }) => {
  const { name, arguments: given = {} } = request.params;
  if (!Object.hasOwn(table, name)) throw new ProtocolError(INVALID_PARAMS, `Unknown name: ${name}`);
  const answer = mcpReq.inputResponses?.question;
  return table[name].run(given, {
    ask: (question, finish) => (answer ? finish(answer) : inputRequired({ inputRequests: { question } })),
    log: mcpReq.log,
    progress: offerings.progressReporter(request.params, mcpReq.notify),
  });
};

function newServer() {
  const server = new Server({ name: "modern-fixture", version: "1.0.0" }, { capabilities: offerings.capabilities });
  server.setRequestHandler("tools/list", () => ({ tools: listOf(tools) }));
  server.setRequestHandler("tools/call", runFrom(tools));
  server.setRequestHandler("prompts/list", () => ({ prompts: listOf(prompts) }));
  server.setRequestHandler("prompts/get", runFrom(prompts));
  server.setRequestHandler("resources/list", () => ({ resources: offerings.resources }));
  server.setRequestHandler("resources/templates/list", () => ({ resourceTemplates: offerings.resourceTemplates }));
  server.setRequestHandler("resources/read", ({ params }) => {
    const result = offerings.readResource(params.uri);
    if (!result) throw new ResourceNotFoundError(params.uri);
    return result;
  });
  server.setRequestHandler("completion/complete", ({ params }) => offerings.complete(params));
  return server;
}

const handler = createMcpHandler(newServer, { legacy: "reject" });
createServer(toNodeHandler(handler)).listen(Number(process.argv[2]), "127.0.0.1");
