
// The question comes in the `_meta` of a tool's result, and the answer goes back through a tool whose key is there too.
const replies = new Map();
const send = (message) => parent.postMessage({ jsonrpc: "2.0", ...message }, "*");
const viewOf = (result) => result?._meta?.["mcp-era-gateway/review"];
let lastId = 0;
let view = null;

function request(method, params) {
  send({ id: ++lastId, method, params });
  return new Promise((resolve) => replies.set(lastId, resolve));
}

function showView(next, otherwise) {
  view = next;
  show(parse(view?.html ?? `<h1>${otherwise}</h1>`).body);
}

async function sendEntries(entries) {
  const args = { case_id: view.caseId, key: view.key, entries: String(entries) };
  const { result, error } = await request("tools/call", { name: "answer_review", arguments: args });
  if (!viewOf(result)) return tell(error?.message ?? result.content[0].text);
  showView(viewOf(result));
  if (!view.key && !result.isError) {
    const text = `I have answered the review. Call await_review with case_id "${view.caseId}" for the result.`;
    request("ui/message", { role: "user", content: [{ type: "text", text }] });
  }
}

main.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link) return;
  event.preventDefault();
  request("ui/open-link", { url: link.href });
});

const applyTheme = (context) => (document.documentElement.style.colorScheme = context?.theme ?? "");

addEventListener("message", ({ source, data: message }) => {
  if (source !== parent || message?.jsonrpc !== "2.0") return;
  const { id, method, params } = message;
  if (method === undefined) replies.get(id)?.(message);
  else if (method === "ping" || method === "ui/resource-teardown") send({ id, result: {} });
  else if (id !== undefined) send({ id, error: { code: -32601, message: "Method not found" } });
  else if (method === "ui/notifications/host-context-changed" && params.theme) applyTheme(params);
  else if (method === "ui/notifications/tool-result") showView(viewOf(params), "No answer is needed here.");
  else if (method === "ui/notifications/tool-cancelled" && !view) showView(null, "The wait was cancelled.");
});

const appInfo = { name: "mcp-era-gateway review", version: "2" };
request("ui/initialize", { protocolVersion: "2026-01-26", appInfo, appCapabilities: {} }).then(({ result }) => {
  applyTheme(result?.hostContext);
  send({ method: "ui/notifications/initialized", params: {} });
  new ResizeObserver(() => {
    send({ method: "ui/notifications/size-changed", params: { height: Math.ceil(document.body.offsetHeight) } });
  }).observe(document.body);
});
