// Refreshes the page in place, so that opened calls, the focus, typed text and the scroll position stay as they are.
"use strict";

const INTERVAL_MS = 5000;

function isInUse(node) {
  return node.matches?.(".call") && (node.open || node.contains(document.activeElement));
}

function copyAttributes(shown, fresh) {
  const names = new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()]);
  names.delete("open");
  for (const name of names) {
    const value = fresh.getAttribute(name);
    if (value === null) shown.removeAttribute(name);
    else if (value !== shown.getAttribute(name)) shown.setAttribute(name, value);
  }
}

// The gateway sends every call in use that it still has, so nothing more will be heard of this one.
function markAsGone(call) {
  const state = call.querySelector(".outcome .state.open");
  if (!state) return;
  Object.assign(state, { className: "state gone", textContent: "no longer kept" });
  call.querySelector(".steps > .note:last-child")?.remove();
}

// Elements with an id are matched by it, and the rest by their place. No node is moved, since that drops the focus.
function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  copyAttributes(shown, fresh);
  let next = shown.firstChild;
  const dropUntil = (end) => {
    while (next !== end) {
      const node = next;
      next = next.nextSibling;
      if (isInUse(node)) markAsGone(node);
      else node.remove();
    }
  };
  for (const wanted of [...fresh.childNodes]) {
    let match = next;
    if (wanted.id) while (match && match.id !== wanted.id) match = match.nextSibling;
    if (match?.nodeName === wanted.nodeName && match.id === wanted.id) {
      dropUntil(match);
      next = match.nextSibling;
      update(match, wanted);
    } else {
      wanted.removeAttribute?.("open");
      shown.insertBefore(wanted, next);
    }
  }
  dropUntil(null);
}

// Returns what is wrong, if anything.
async function refresh() {
  const address = new URL(location.pathname + location.search, location.origin);
  const inUse = [...document.querySelectorAll(".call")].filter(isInUse);
  address.searchParams.set("opened", inUse.slice(0, 100).map((call) => call.dataset.call).join(","));
  const response = await fetch(address, { signal: AbortSignal.timeout(4 * INTERVAL_MS) });
  const text = await response.text();
  const fresh = new DOMParser().parseFromString(text, "text/html");
  if (!fresh.querySelector("main")) return `The reply was HTTP ${response.status}: ${text.slice(0, 200)}`;
  // Rows come and go above what is being read, which is the topmost of these. The page is scrolled to keep it in place.
  const isOnScreen = (node) => {
    const box = node.getBoundingClientRect();
    return box.bottom > 0 && box.top < innerHeight;
  };
  const parts = [...document.querySelectorAll("section:not(#calls), #filter, .call")];
  const anchor = scrollY > 0 && parts.filter((node) => !node.matches(".call") || isInUse(node)).find(isOnScreen);
  const top = anchor && anchor.getBoundingClientRect().top;
  for (const part of ["header", "main", "footer"]) update(document.querySelector(part), fresh.querySelector(part));
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function refreshOrWarn() {
  const problem = await refresh().catch(() => "The gateway does not answer.");
  Object.assign(document.getElementById("stale"), { hidden: !problem, textContent: `This page is out of date. ${problem}` });
}

async function keepRefreshing() {
  if (!document.hidden && new URLSearchParams(location.search).has("live")) await refreshOrWarn();
  setTimeout(keepRefreshing, INTERVAL_MS);
}

// Following the link would load the page anew, and close the opened calls.
document.getElementById("refresh")?.addEventListener("click", (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  history.replaceState(null, "", event.currentTarget.href);
  refreshOrWarn();
});

setTimeout(keepRefreshing, INTERVAL_MS);
