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
      if (!isInUse(node)) node.remove();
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

async function refresh() {
  const address = new URL(location.pathname + location.search, location.origin);
  const inUse = [...document.querySelectorAll(".call")].filter(isInUse);
  address.searchParams.set("opened", inUse.slice(0, 100).map((call) => call.dataset.call).join(","));
  const response = await fetch(address, { signal: AbortSignal.timeout(4 * INTERVAL_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  // Rows come and go above what is being read, so the page is scrolled to keep that in its place.
  const isOnScreen = (node) => {
    const box = node.getBoundingClientRect();
    return box.bottom > 0 && box.top < innerHeight;
  };
  const anchor = scrollY > 0 && [...document.querySelectorAll(".call")].filter(isInUse).find(isOnScreen);
  const top = anchor && anchor.getBoundingClientRect().top;
  for (const part of ["main", "footer"]) update(document.querySelector(part), fresh.querySelector(part));
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function keepRefreshing() {
  const warning = document.getElementById("stale");
  try {
    if (!document.hidden) await refresh();
    warning.hidden = true;
  } catch {
    warning.hidden = false;
  }
  setTimeout(keepRefreshing, INTERVAL_MS);
}

setTimeout(keepRefreshing, INTERVAL_MS);
