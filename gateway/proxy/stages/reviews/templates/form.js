// The page and the App both start with this. Each then defines `sendEntries`, its own way to the gateway.
const main = document.querySelector("main");
const tell = (trouble) => (document.getElementById("trouble").textContent = trouble);
let isSending = false;

// The gateway has escaped all that came from a server or a client.
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

function show(content) {
  main.replaceChildren(...content.childNodes);
  tell("");
  (main.querySelector("[autofocus]") ?? main.querySelector("h1[tabindex]"))?.focus();
}

// It listens for clicks, because a host's sandbox lets no form be submitted.
main.addEventListener("click", async (event) => {
  const button = event.target.closest("button[name=action]");
  if (!button) return;
  event.preventDefault();
  if (isSending) return;
  const entries = new URLSearchParams([...new FormData(button.form), ["action", button.value]]);
  isSending = main.ariaBusy = true;
  try {
    await sendEntries(entries);
  } catch (error) {
    tell(`No reply came, so the answer may not have been sent. It is safe to send it again. (${error.message})`);
  }
  isSending = main.ariaBusy = false;
});
