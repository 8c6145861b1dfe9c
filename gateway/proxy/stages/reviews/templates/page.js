
let answersSent = 0;

function showPage(html) {
  const page = parse(html);
  const next = page.querySelector("main[data-state]");
  if (!next) throw new Error("something other than the gateway replied");
  document.title = page.title;
  main.dataset.state = next.dataset.state;
  // The same question may come with another notice, and then keeps the form as the person has filled it in.
  const [form, numberIn] = [main.querySelector("form"), (where) => where.querySelector("[name=number]")?.value];
  const keepsForm = form && !isSending && numberIn(form) === numberIn(next);
  show(next);
  if (keepsForm) main.querySelector("form").replaceWith(form);
}

const ask = (options) => fetch(location.href, { ...options, headers: { "Review-State": main.dataset.state } });

async function sendEntries(body) {
  answersSent++;
  const response = await ask({ method: "POST", body });
  const html = await response.text();
  // A notice that the gateway is in trouble must not take away what was typed.
  const notice = response.status === 503 && parse(html).querySelector('main[data-state=""] #notice');
  if (notice) tell(notice.textContent);
  else showPage(html);
}

// The gateway answers 204 while the state is the same, so what a person has typed stays. An empty state is final.
async function follow() {
  const before = answersSent;
  try {
    if (!main.dataset.state || isSending) return;
    const response = await ask();
    const html = await response.text();
    if (answersSent !== before) return;
    if (response.status === 401) return tell("Your sign-in has ended. Reload the page to sign in again.");
    if (response.status >= 500) throw new Error();
    if (response.status !== 204) return showPage(html);
    document.getElementById("time-left")?.replaceChildren(response.headers.get("Review-Time-Left"));
    if (document.getElementById("trouble").textContent === OUT_OF_TOUCH) tell("");
  } catch {
    tell(OUT_OF_TOUCH);
  } finally {
    setTimeout(follow, POLL_MILLISECONDS);
  }
}

const OUT_OF_TOUCH = "The gateway cannot be reached. If it was started by an agent that has gone, nothing more will run.";
const POLL_MILLISECONDS = 2000;
setTimeout(follow, POLL_MILLISECONDS);
