// Keeps the pages up to date, previews a rule as it is typed, and ticks all rows at once.
// Every switch works without it.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;
const dashboard = document.querySelector("[data-room]");
const all = (selector, root = dashboard) => [...root.querySelectorAll(selector)];
const toggled = new Map(); // Whether the operator left each <details> open, by id.
const freshAt = new Map(all("[data-live]").map((part) => [part, new Date()]));
const ticks = (root) => all("[name=_selected_action]", root);

// Return the page as it is now, or throw an error whose message says why not.
async function ask(options = {}) {
  let response, text;
  try {
    response = await fetch(location.href, {
      ...options,
      headers: { "Breakerboard-Live": "1" },
      redirect: "manual",
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    text = await response.text();
  } catch {
    throw new Error("The server is not answering.");
  }
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) throw new Error("You are logged out, or may no longer see it.");
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!response.ok || !page.querySelector("[data-room]")) throw new Error(`The server sent another page, with status ${response.status}.`);
  const problem = page.querySelector("[data-problem]");
  if (problem) throw new Error(problem.textContent.trim());
  return page;
}

// Replacing a part must cost the operator nothing: no tick, no focus, no selected text, no click.
let pressingUntil = 0;
addEventListener("pointerdown", () => (pressingUntil = performance.now() + 3000));
addEventListener("pointerup", () => (pressingUntil = performance.now() + 200));
addEventListener("submit", () => (pressingUntil = performance.now() + 1000)); // A second click may follow.

function hasSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(part, true);
}

function keepRows(part, fresh) {
  const body = fresh.querySelector("#result_list tbody");
  const old = all("tr[data-key]", part);
  const ticked = new Set(ticks(part).filter((box) => box.checked).map((box) => box.value));
  if (!body) return !ticked.size; // The ticked rows would have nowhere to stay.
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
  for (const part of all(".bb-why, .bb-button", copy)) part.remove();
  return copy;
}

// Return why the part was left as it is, if it was.
function replace(part, fresh) {
  const describe = (each) => [each.tagName, each.id, each.name, each.value, each.getAttribute("href")].join();
  const focused = part.contains(document.activeElement) && describe(document.activeElement);
  const scrolled = all(".bb-scroll", part).map((box) => box.scrollLeft);
  if (!fresh) return "Reload it.";
  if (hasSelection(part)) return "It is paused while text is selected.";
  if (!keepRows(part, fresh)) return "The ticked rows are gone: untick them to see what is left.";
  for (const [id, isOpen] of toggled) fresh.querySelector(`#${id}`)?.toggleAttribute("open", isOpen);
  part.replaceChildren(...fresh.childNodes);
  all(".bb-scroll", part).forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
  freshAt.set(part, new Date());
  if (focused) all("a, button, input, summary", part).find((each) => describe(each) === focused)?.focus({ preventScroll: true });
}

// Every live part is either current, or dimmed under a notice that says since when and why.
function showOutdated(reasons) {
  const notice = document.getElementById("bb-offline");
  const outdated = [...reasons].filter(([, why]) => why);
  for (const [part, why] of reasons) part.classList.toggle("bb-outdated", Boolean(why));
  notice.hidden = !outdated.length;
  if (notice.hidden) return;
  const since = new Date(Math.min(...outdated.map(([part]) => freshAt.get(part)))).toLocaleTimeString();
  const text = `${outdated.length < reasons.size ? "The dimmed part" : "This page"} has not been updated since ${since}. ${outdated[0][1]}`;
  if (notice.textContent !== text) notice.textContent = text;
}

const forEachPart = (reasonFor) => new Map(all("[data-live]").map((part) => [part, reasonFor(part)]));

async function update() {
  if (!document.querySelector("#bb-refresh input").checked) return showOutdated(forEachPart(() => "Live is switched off."));
  try {
    const page = await ask();
    if (performance.now() < pressingUntil) return;
    const top = () => document.getElementById("result_list")?.getBoundingClientRect().top;
    const before = dashboard.querySelector("#result_list:hover") && top();
    showOutdated(forEachPart((part) => replace(part, page.querySelector(`[data-live="${part.dataset.live}"]`))));
    prepare();
    if (before) scrollBy(0, (top() ?? before) - before); // The list stays under the pointer.
  } catch (error) {
    showOutdated(forEachPart(() => error.message));
  }
}

async function refresh() {
  const began = performance.now();
  if (!document.hidden) await update();
  // A slow server is asked less often: it may be the one in trouble.
  setTimeout(refresh, Math.max(REFRESH_MS, Math.min(4 * (performance.now() - began), PATIENCE_MS)));
}

// A row is switched as the operator saw it when ticking it, whatever a later refresh has brought.
function noteTicks() {
  const seen = document.querySelector("[data-live=rows] [name=seen]");
  if (!seen) return;
  const unnoted = new Set(ticks().filter((box) => box.checked).map((box) => `seen:${box.value}`));
  for (const note of all("[name^='seen:']")) if (!unnoted.delete(note.name)) note.remove();
  for (const name of unnoted) seen.form.append(Object.assign(seen.cloneNode(), { name }));
}

function markWide() {
  for (const box of all(".bb-scroll")) box.classList.toggle("bb-wide", box.scrollWidth > box.clientWidth + 1);
}

function prepare() {
  markWide();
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
    if (seconds < 120 && !hasSelection(each)) each.textContent = `${seconds} s`;
  }
}

function previewAsTyped(form) {
  let timer, newest;
  form.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const asked = (newest = ask({ method: "POST", body: new URLSearchParams(new FormData(form)) }));
      const fresh = await asked.then((page) => page.getElementById("bb-preview").childNodes, (error) => [`There is no preview. ${error.message}`]);
      if (asked === newest) document.getElementById("bb-preview").replaceChildren(...fresh);
    }, 300);
  });
}

dashboard.addEventListener("change", ({ target }) => {
  if (target.id === "bb-all") for (const box of ticks()) box.checked = target.checked;
  noteTicks();
});
dashboard.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details?.id) toggled.set(details.id, !details.open);
});
addEventListener("resize", markWide);
addEventListener("pageshow", noteTicks); // The Back button restores ticks.
prepare();
setInterval(countDown, 250);
for (const form of all("#bb-rule")) previewAsTyped(form);
if (dashboard.querySelector("[data-live]:not([data-live=banners])")) {
  document.getElementById("bb-refresh").hidden = false;
  setTimeout(refresh, REFRESH_MS);
}
