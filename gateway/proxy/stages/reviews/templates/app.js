"use strict";
// Follows the script of builtin:approval, whose form it uses. The question comes in the `_meta` of a tool's result,
// and the answer goes back through a tool that only this App has the key to.
const replies = new Map();
const details = element("small", { id: "details" });
const onward = element("button", { id: "onward", type: "button", hidden: true }, "Continue to the server's page");
details.style.marginBottom = "12px";
byId("message").after(details);
byId("form").after(onward);
byId("form").hidden = true;
let lastId = INITIALIZE_ID;

function request(method, params) {
  send({ id: ++lastId, method, params });
  return new Promise((resolve) => replies.set(lastId, resolve));
}

const viewOf = (result) => result?._meta?.["mcp-era-gateway/review"];

function showClosed(text) {
  close("");
  byId("form").hidden = true;
  byId("message").textContent = text;
}

function showView(view) {
  details.textContent = [view.name, view.arguments].filter(Boolean).join("\n");
  onward.hidden = !view.link;
  onward.onclick = () => request("ui/open-link", { url: view.link });
  if (!view.question) return showClosed(view.closed);
  const { mode, message, url, requestedSchema } = view.question;
  if (mode === "url") details.textContent += `\n\nThe server wants you to open this page:\n${url}`;
  try {
    show({ message, requestedSchema: requestedSchema ?? {} }, (result) => submit(view, result));
  } catch {
    show({ message, requestedSchema: {} }, (result) => submit(view, result));
    byId("problem").textContent = "This form has a kind of field that cannot be shown here.";
  }
  byId("form").hidden = false;
}

async function submit(view, { action, content }) {
  byId("status").textContent = "Sending…";
  const args = { case_id: view.caseId, key: view.key, number: view.number, action, content };
  const { result, error } = await request("tools/call", { name: "answer_review", arguments: args });
  const next = viewOf(result);
  const problem = error?.message ?? (result.isError ? result.content[0].text : "");
  if (!next || next.number === view.number) {
    // The same question is still open, so the person keeps what they typed.
    reopen();
    byId("problem").textContent = [problem, ...Object.entries(next?.problems ?? {}).map((p) => p.join(": "))].join(" ");
    return;
  }
  showView(next);
  byId("problem").textContent = problem;
  if (!next.question && !problem) {
    const text = `I have answered the review. Call await_review with case_id "${view.caseId}" for the result.`;
    request("ui/message", { role: "user", content: [{ type: "text", text }] });
  }
}

addEventListener("message", ({ source, data: message }) => {
  if (source !== parent || message?.jsonrpc !== "2.0") return;
  if (message.method === undefined) {
    replies.get(message.id)?.(message);
    replies.delete(message.id);
  } else if (message.method === "ui/notifications/tool-result") {
    const view = viewOf(message.params);
    if (view) showView(view);
    else showClosed("No answer is needed any more.");
  } else if (message.method === "ui/notifications/tool-cancelled" && !asked) {
    showClosed("The wait was cancelled.");
  }
});
