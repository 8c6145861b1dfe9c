// The tools, prompts and resources that the conformance scenarios of both revisions describe. Imports no SDK.
// A tool's `run` takes its arguments and a `call` from the server: { ask, log, progress }.
import { setTimeout as sleep } from "node:timers/promises";
import { crc32, deflateSync } from "node:zlib";

function onePixelPng() {
  const uint32 = (value) => Buffer.from(value.toString(16).padStart(8, "0"), "hex");
  const chunk = (type, data) => {
    const body = Buffer.concat([Buffer.from(type), data]);
    return [uint32(data.length), body, uint32(crc32(body))];
  };
  const header = Buffer.concat([uint32(1), uint32(1), Buffer.from([8, 2, 0, 0, 0])]); // 1 by 1, 8-bit RGB
  return Buffer.concat([
    Buffer.from("\x89PNG\r\n\x1a\n", "latin1"),
    ...chunk("IHDR", header),
    ...chunk("IDAT", deflateSync(Buffer.from([0, 0, 128, 255]))),
    ...chunk("IEND", Buffer.alloc(0)),
  ]);
}

function silentWav() {
  const uint32 = (value) => Buffer.from(value.toString(16).padStart(8, "0"), "hex").reverse();
  const samples = Buffer.alloc(8, 128);
  const pcmMono = Buffer.from([1, 0, 1, 0]);
  const eightBit = Buffer.from([1, 0, 8, 0]);
  const format = [Buffer.from("WAVEfmt "), uint32(16), pcmMono, uint32(8000), uint32(8000), eightBit];
  const body = Buffer.concat([...format, Buffer.from("data"), uint32(samples.length), samples]);
  return Buffer.concat([Buffer.from("RIFF"), uint32(body.length), body]);
}

const image = { type: "image", mimeType: "image/png", data: onePixelPng().toString("base64") };
const audio = { type: "audio", mimeType: "audio/wav", data: silentWav().toString("base64") };
const embedded = (uri, mimeType, text) => ({ type: "resource", resource: { uri, mimeType, text } });

export const string = { type: "string" };
export const text = (value) => ({ type: "text", text: value });
export const says = (value) => ({ content: [text(value)] });
export const userSays = (...blocks) => ({ messages: blocks.map((content) => ({ role: "user", content })) });
export const object = (properties = {}, required = Object.keys(properties)) => ({ type: "object", properties, required });
export const tool = (description, run, inputSchema = object()) => ({ description, inputSchema, run });
export const form = (message, requestedSchema) => ({ method: "elicitation/create", params: { message, requestedSchema } });
export const sampling = (prompt) => ({
  method: "sampling/createMessage",
  params: { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 },
});
export const describe = ({ action, content }) => `action=${action}, content=${JSON.stringify(content ?? {})}`;

/** The entries of a list result, from a table by name. */
export const listOf = (table) => Object.entries(table).map(([name, { run, ...entry }]) => ({ name, ...entry }));

export const tools = {
  test_simple_text: tool("Returns text", () => says("Plain text.")),
  test_image_content: tool("Returns an image", () => ({ content: [image] })),
  test_audio_content: tool("Returns a sound", () => ({ content: [audio] })),
  test_embedded_resource: tool("Returns a resource", () => ({
    content: [embedded("test://embedded-resource", "text/plain", "Text inside a resource.")],
  })),
  test_multiple_content_types: tool("Returns text, an image and a resource", () => ({
    content: [text("Three kinds:"), image, embedded("test://mixed-content-resource", "application/json", "[1,2,3]")],
  })),
  test_error_handling: tool("Always fails", () => ({ ...says("Failed on purpose."), isError: true })),
  test_tool_with_progress: tool("Reports progress three times", async (_, call) => {
    for (const progress of [0, 50, 100]) {
      await call.progress(progress, 100);
      await sleep(50);
    }
    return says("Finished.");
  }),
  json_schema_2020_12_tool: tool("Has a schema with 2020-12 keywords", (given) => says(JSON.stringify(given)), {
    $schema: "https://json-schema.org/draft/2020-12/schema",
    type: "object",
    $defs: { address: { $anchor: "addressDef", ...object({ street: string, city: string }, []) } },
    properties: { address: { $ref: "#/$defs/address" }, byPost: { type: "boolean" }, email: string },
    allOf: [{ anyOf: [{ required: ["address"] }, { required: ["email"] }] }],
    if: { properties: { byPost: { const: true } }, required: ["byPost"] },
    then: { required: ["address"] },
    else: { required: ["email"] },
    additionalProperties: false,
  }),
};

const prompt = (description, run, ...names) => ({
  description,
  run,
  arguments: names.map((name) => ({ name, required: true })),
});

export const prompts = {
  test_simple_prompt: prompt("Has no arguments", () => userSays(text("A plain prompt."))),
  test_prompt_with_arguments: prompt(
    "Repeats its arguments",
    ({ arg1, arg2 }) => userSays(text(`First ${arg1}, then ${arg2}.`)),
    "arg1",
    "arg2",
  ),
  test_prompt_with_embedded_resource: prompt(
    "Embeds a resource",
    ({ resourceUri }) => userSays(embedded(resourceUri, "text/plain", "Text inside a resource."), text("Sum it up.")),
    "resourceUri",
  ),
  test_prompt_with_image: prompt("Shows an image", () => userSays(image, text("What colour is it?"))),
};

const contents = [
  { uri: "test://static-text", mimeType: "text/plain", text: "Text that never changes." },
  { uri: "test://static-binary", mimeType: "image/png", blob: image.data },
  { uri: "test://watched-resource", mimeType: "text/plain", text: "Text to subscribe to." },
];

export const resources = contents.map(({ uri, mimeType }) => {
  const name = new URL(uri).host;
  return { uri, mimeType, name, description: `The ${name} resource` };
});

export const resourceTemplates = [
  { uriTemplate: "test://template/{id}/data", name: "data", description: "Data by id", mimeType: "application/json" },
];

/** The result of resources/read, or undefined for an unknown URI. */
export function readResource(uri) {
  const id = uri.match(/^test:\/\/template\/([^/]+)\/data$/)?.[1];
  const found = id
    ? { uri, mimeType: "application/json", text: JSON.stringify({ id }) }
    : contents.find((content) => content.uri === uri);
  return found && { contents: [found] };
}

export function complete({ argument }) {
  return { completion: { values: ["testing", "tested", "parked"].filter((word) => word.startsWith(argument.value)) } };
}

export const capabilities = {
  tools: { listChanged: true },
  prompts: { listChanged: true },
  resources: { listChanged: true, subscribe: true },
  completions: {},
  logging: {},
};

/** A `call.progress` that sends through `notify`, if the request asked for progress. */
export const progressReporter = (params, notify) => async (progress, total) => {
  const progressToken = params._meta?.progressToken;
  if (progressToken === undefined) return;
  await notify({ method: "notifications/progress", params: { progressToken, progress, total } });
};
