// What the TypeScript client drivers share: a script in on standard input, a transcript out on standard output.
// tests/support/clients.py writes the one and reads the other.
import { json } from "node:stream/consumers";

export const script = await json(process.stdin);
export const clientInfo = { name: "test-client", version: "1.0.0" };
export const httpOptions = { requestInit: { headers: script.headers } };
export const stdioOptions = script.command && { command: script.command[0], args: script.command.slice(1) };

const questions = [];
const notifications = [];

const kinds = {
  elicitation: {
    method: "elicitation/create",
    declared: { form: {}, url: {} },
    answer({ requestedSchema }) {
      if (script.action !== "accept" || !requestedSchema) return { action: script.action };
      const wanted = Object.entries(script.answers).filter(([name]) => name in requestedSchema.properties);
      return { action: "accept", content: Object.fromEntries(wanted) };
    },
  },
  sampling: {
    method: "sampling/createMessage",
    declared: {},
    answer: () => ({ role: "assistant", content: { type: "text", text: script.sample }, model: "test-model" }),
  },
  roots: {
    method: "roots/list",
    declared: { listChanged: true },
    answer: () => ({ roots: script.roots.map((uri) => ({ uri })) }),
  },
};

export const capabilities = Object.fromEntries(script.capabilities.map((name) => [name, kinds[name].declared]));

/** A [method, handler] pair for each declared capability. */
export const handlers = script.capabilities.map((name) => {
  const { method, answer } = kinds[name];
  const handler = async ({ params = {} }) => {
    questions.push({ method, params });
    return answer(params);
  };
  return [method, handler];
});

const sdkMethods = {
  ping: "ping",
  "tools/list": "listTools",
  "prompts/list": "listPrompts",
  "prompts/get": "getPrompt",
  "resources/list": "listResources",
  "resources/templates/list": "listResourceTemplates",
  "resources/read": "readResource",
  "resources/subscribe": "subscribeResource",
  "resources/unsubscribe": "unsubscribeResource",
};

/** Sends each step through the SDK's own method for it, so that the SDK's checks apply, and prints the transcript. */
export async function play(client, transport, revision, callTool) {
  // Taken from the transport, because the SDKs drop progress that arrives together with its result.
  const deliver = transport.onmessage;
  transport.onmessage = (message, ...rest) => {
    if (message.method && !("id" in message)) notifications.push({ method: message.method, params: message.params });
    deliver(message, ...rest);
  };
  const outcomes = [];
  for (const { method, params } of script.steps) {
    try {
      const sent = method === "tools/call" ? callTool(params, { onprogress() {} }) : client[sdkMethods[method]](params);
      outcomes.push({ result: await sent });
    } catch (error) {
      outcomes.push({ error: { code: error.code, message: error.message, data: error.data } });
    }
  }
  process.stdout.write(JSON.stringify({ revision, outcomes, questions, notifications }));
}
