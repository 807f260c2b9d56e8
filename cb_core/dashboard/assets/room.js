// Keeps the pages up to date, previews a rule as it is typed, and ticks all rows at once.
// Every switch works without it.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;
const dashboard = document.querySelector("[data-room]");
const all = (selector, root = dashboard) => [...root.querySelectorAll(selector)];
const ticks = (root) => all("[name=_selected_action]", root);

async function ask(options = {}) {
  const response = await fetch(location.href, {
    ...options,
    headers: { "Breakerboard-Live": "1" },
    redirect: "error",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !page.querySelector("[data-room]")) throw new Error();
  return page;
}

// Replacing a part must cost the operator nothing: no tick, no focus, no selected text, no click.
let pressingUntil = 0;
addEventListener("pointerdown", () => (pressingUntil = performance.now() + 3000));
addEventListener("pointerup", () => (pressingUntil = performance.now() + 200));

function isInUse(part) {
  const selection = getSelection();
  return performance.now() < pressingUntil || (!selection.isCollapsed && selection.containsNode(part, true));
}

function keepRows(part, fresh) {
  const body = fresh.querySelector("#result_list tbody");
  const old = all("tr[data-key]", part);
  const ticked = new Set(ticks(part).filter((box) => box.checked).map((box) => box.value));
  if (!body) return !ticked.size;
  const rows = new Map(all("tr[data-key]", fresh).map((row) => [row.dataset.key, row]));
  if (part.querySelector("#result_list")?.matches(":hover")) {
    // A row that moved now would put another breaker's button under the pointer.
    body.prepend(...old.map((row) => rows.get(row.dataset.key) ?? left(row)));
  } else {
    body.append(...old.filter((row) => ticked.has(row.dataset.key) && !rows.has(row.dataset.key)).map(left));
  }
  for (const box of ticks(fresh)) box.checked = ticked.has(box.value);
  return true;
}

function left(row) {
  const copy = row.cloneNode(true);
  copy.querySelector(".bb-state").textContent = "No longer fits this page";
  return copy;
}

function replace(part, fresh) {
  const describe = (each) => [each.tagName, each.id, each.name, each.value, each.getAttribute("href")].join();
  const focused = part.contains(document.activeElement) && describe(document.activeElement);
  const scrolled = all(".bb-scroll", part).map((box) => box.scrollLeft);
  if (isInUse(part) || !keepRows(part, fresh)) return;
  part.replaceChildren(...fresh.childNodes);
  all(".bb-scroll", part).forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
  prepare();
  if (focused) all("a, button, input", part).find((each) => describe(each) === focused)?.focus({ preventScroll: true });
}

let freshAt = new Date();

async function refresh() {
  const began = performance.now();
  const notice = document.getElementById("bb-offline");
  if (!document.hidden && document.querySelector("#bb-refresh input").checked) {
    let why = "The server is not answering, or you are logged out.";
    try {
      const page = await ask();
      if (!page.querySelector("[data-live]")) {
        why = page.querySelector("[role=alert]:not([hidden])").textContent;
        throw new Error();
      }
      const top = () => document.getElementById("result_list")?.getBoundingClientRect().top;
      const before = dashboard.querySelector("#result_list:hover") && top();
      for (const part of all("[data-live]")) replace(part, page.querySelector(`[data-live="${part.dataset.live}"]`));
      if (before) scrollBy(0, (top() ?? before) - before); // The list stays under the pointer.
      freshAt = new Date();
      notice.hidden = true;
    } catch {
      notice.textContent = `This page has not been updated since ${freshAt.toLocaleTimeString()}. ${why}`;
      notice.hidden = false;
    }
  }
  // A slow server is asked less often: it may be the one in trouble.
  setTimeout(refresh, Math.max(REFRESH_MS, Math.min(4 * (performance.now() - began), PATIENCE_MS)));
}

function prepare() {
  const every = document.getElementById("bb-all");
  if (every) {
    every.hidden = false;
    every.checked = ticks().every((box) => box.checked);
  }
  for (const each of all("[data-left]:not([data-ends])")) each.dataset.ends = performance.now() + 1000 * each.dataset.left;
}

function countDown() {
  for (const each of all("[data-ends]")) {
    const seconds = Math.max(0, Math.ceil((each.dataset.ends - performance.now()) / 1000));
    if (seconds < 120 && !isInUse(each)) each.textContent = `${seconds} s`;
  }
}

function previewAsTyped(form) {
  let timer, newest;
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const asked = (newest = ask({ method: "POST", body: new URLSearchParams(new FormData(form)) }));
      const fresh = (await asked.catch(() => null))?.getElementById("bb-preview");
      if (asked === newest) document.getElementById("bb-preview").replaceChildren(...(fresh?.childNodes ?? ["There is no preview: the server is not answering."]));
    }, 300);
  });
}

dashboard.addEventListener("change", ({ target }) => {
  if (target.id === "bb-all") for (const box of ticks()) box.checked = target.checked;
});
prepare();
setInterval(countDown, 250);
for (const form of all("#bb-rule")) previewAsTyped(form);
if (dashboard.querySelector("[data-live]")) {
  document.getElementById("bb-refresh").hidden = false;
  setTimeout(refresh, REFRESH_MS);
}
