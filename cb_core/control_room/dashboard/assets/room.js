// Keeps the pages up to date, previews a rule as it is typed, and ticks all rows at once.
// Every switch works without it.
//
// A refresh changes words and figures in place. Whatever would add, remove, change or move a row
// or a button is held back, dimmed and announced, until the operator asks for it or nobody can
// be aiming at the page.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;
const TARGETS = "button, input:not([type=hidden]), select, tr[data-key]"; // What people aim at.
const LOGGED_OUT = "You are logged out, or may no longer see it. Reload it to log in.";
const dashboard = document.querySelector("[data-room]");
const notice = document.getElementById("bb-offline");
const showChanges = notice.querySelector("button");
const all = (selector, root = dashboard) => [...root.querySelectorAll(selector)];
const ticks = (root) => all("[name=_selected_action]", root);
const ticked = () => ticks().filter((box) => box.checked).map((box) => box.value);
const textOf = (element) => element.textContent.trim().replace(/\s+/g, " ");
const parts = all("[data-live]");
const partIn = (page, part) => page.querySelector(`[data-live="${part.dataset.live}"]`);

// The server refuses to overwrite a change that is newer than this. A refresh never advances it.
let seen = dashboard.querySelector("[name=seen]")?.value;
let latest; // The page as it was last fetched.
let updatedAt = new Date();
let isLoggedOut = false;
// After a click has loaded the page, the browser may not say where the pointer is until it moves.
let isPointerResting = Boolean(document.referrer);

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
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) throw new Error(LOGGED_OUT);
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!response.ok || !page.querySelector("[data-room]")) throw new Error(`The server sent another page, with status ${response.status}.`);
  const problem = page.querySelector("[data-problem]");
  if (problem) throw new Error(textOf(problem));
  if (!parts.every((part) => partIn(page, part))) throw new Error("Reload it.");
  return page;
}

// Updating in place.

const hasTarget = (element) => element.matches(TARGETS) || element.querySelector(TARGETS);

// Return what identifies an element from one refresh to the next. A button is what it does.
function identity(element) {
  if (element.matches("button, input")) return [element.id, element.name, element.value].join();
  const subject = element.matches("tr, li") && (element.dataset.key ?? element.querySelector("button")?.value);
  return subject || [element.tagName, element.id, element.classList[0], element.getAttribute("aria-label")].join();
}

function childrenByIdentity(parent) {
  const children = new Map();
  for (const child of all(":scope > :not([type=hidden])", parent)) {
    let key = identity(child);
    while (children.has(key)) key += "+";
    children.set(key, child);
  }
  return children;
}

// An edit can be undone. If it is, the elements in `outdated` no longer tell the truth.
function swap(old, fresh) {
  const copy = fresh.cloneNode(true);
  return { apply: () => old.replaceWith(copy), undo: () => copy.replaceWith(old), outdated: [old] };
}

// Add and remove children, for a parent whose targets stay as they are.
function reshape(parent, children, freshChildren) {
  const gone = [...children].filter(([key]) => !freshChildren.has(key)).map(([, child]) => child);
  const added = [...freshChildren].filter(([key]) => !children.has(key)).map(([, child]) => [child.cloneNode(true), [...freshChildren.values()].indexOf(child)]);
  const placeholders = gone.map(() => new Text());
  return {
    apply() {
      gone.forEach((child, index) => child.replaceWith(placeholders[index]));
      for (const [child, index] of added) parent.insertBefore(child, all(":scope > :not([type=hidden])", parent)[index] ?? null);
    },
    undo() {
      for (const [child] of added) child.remove();
      gone.forEach((child, index) => placeholders[index].replaceWith(child));
    },
    outdated: gone,
  };
}

// Sort the differences into `edits` to try, and those that would alter a target, which are `held`.
function compare(parent, freshParent, edits, held) {
  const [children, freshChildren] = [parent, freshParent].map(childrenByIdentity);
  const targets = (each) => [...each].filter(([, child]) => hasTarget(child)).map(([key]) => key).join("\n");
  for (const [key, child] of children) {
    const fresh = freshChildren.get(key);
    if (!fresh || child.isEqualNode(fresh)) continue;
    if (hasTarget(child) || hasTarget(fresh) || child.matches("dl")) compare(child, fresh, edits, held);
    else edits.push(swap(child, fresh));
    if (child.matches("tr")) child.className = fresh.className;
  }
  const edit = reshape(parent, children, freshChildren);
  if (targets(children) !== targets(freshChildren)) held.push(edit);
  else if (edit.outdated.length || children.size !== freshChildren.size) edits.push(edit);
}

// Return where each target on the screen is.
function layout() {
  markWide();
  const boxes = all(TARGETS).filter((each) => each !== showChanges).map((each) => each.getBoundingClientRect());
  return boxes.map((box) => (box.bottom > 0 && box.top < innerHeight ? [box.left, box.top, box.right, box.bottom].map(Math.round) : "")).join();
}

// Make the edits that move no target, and return the others. Halving finds them in a few layouts.
function applyUnlessMoving(edits, before = layout()) {
  for (const edit of edits) edit.apply();
  if (!edits.length || layout() === before) return [];
  for (const edit of edits.toReversed()) edit.undo();
  if (edits.length === 1) return edits;
  const half = edits.length >> 1;
  return [edits.slice(0, half), edits.slice(half)].flatMap((some) => applyUnlessMoving(some, before));
}

// Catching up.

// A finger gives no warning, so on a touch screen someone always could be.
function couldBeAiming() {
  const wouldLoseTick = ticked().some((value) => !ticks(latest).some((box) => box.value === value));
  const isPointedAt = isPointerResting || dashboard.closest("#content").matches(":hover"); // The dashboard itself ignores the pointer as it settles.
  return navigator.maxTouchPoints > 0 || isPointedAt || dashboard.matches(":has(button:focus, [data-live] :focus)") || wouldLoseTick;
}

function catchUp(someParts) {
  const wasTicked = new Set(ticked());
  for (const part of someParts) part.replaceChildren(...partIn(latest, part).cloneNode(true).childNodes);
  for (const box of ticks()) box.checked = wasTicked.has(box.value);
  for (const field of all("[data-live] [name=seen]")) field.value = seen;
  // Someone may be on their way to a button, so take no click for a moment.
  dashboard.animate({ pointerEvents: ["none", "none"], opacity: [0.6, 1] }, 700);
}

// Change the page, and keep the operator's focus, open panels and sideways scrolling.
function keepingPlace(change) {
  const describe = (each) => [identity(each), each.getAttribute("href")].join();
  const focused = document.activeElement;
  const scrolled = all(".bb-scroll").map((box) => box.scrollLeft);
  for (const panel of all("details[id]")) latest.getElementById(panel.id)?.toggleAttribute("open", panel.open);
  change();
  prepare();
  all(".bb-scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
  if (document.activeElement !== focused) all("a, summary").find((each) => describe(each) === describe(focused))?.focus({ preventScroll: true });
}

// Everything is either current, or dimmed under a notice that says why.

function announce(text, outdated = [], { canShow = false } = {}) {
  for (const each of outdated) each.classList.add("bb-outdated");
  const words = notice.querySelector("[role=alert]");
  if (words.textContent !== text) words.textContent = text;
  notice.hidden = !text;
  showChanges.hidden = !canShow;
}

function announceStale(why) {
  const time = updatedAt.toLocaleTimeString([], { timeZoneName: "short" });
  announce(`This page has not been updated since ${time}. ${why}`, parts);
}

// The headlines and alerts that there is no room for are quoted.
function announceHeld(outdated) {
  const headlines = (root) => all("[data-live] :is(.bb-summary, .bb-alert)", root).map(textOf);
  const shown = headlines(dashboard);
  const news = headlines(latest).filter((text) => !shown.includes(text));
  announce(["There are changes that would move rows or buttons.", ...news.slice(0, 3)].join(" "), outdated, { canShow: true });
}

function hasSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(part, true);
}

function showLatest() {
  const paused = parts.filter(hasSelection);
  const running = parts.filter((part) => !paused.includes(part));
  const edits = [];
  const held = [];
  for (const each of all(".bb-outdated")) each.classList.remove("bb-outdated");
  for (const part of running) compare(part, partIn(latest, part), edits, held);
  held.push(...applyUnlessMoving(edits));
  if (held.length && couldBeAiming()) return announceHeld([...paused, ...held.flatMap((edit) => edit.outdated)]);
  if (held.length) catchUp(running);
  announce(paused.length ? "The dimmed part is paused while text is selected." : "", paused);
}

function acknowledge() {
  seen = latest.querySelector("[name=seen]")?.value;
  keepingPlace(() => catchUp(parts));
  for (const part of parts) part.classList.remove("bb-outdated");
  announce("");
}

async function update() {
  try {
    if (!document.querySelector("#bb-refresh input").checked) throw new Error("Live is switched off.");
    latest = await ask();
    [updatedAt, isLoggedOut] = [new Date(), false];
    keepingPlace(showLatest);
  } catch (error) {
    isLoggedOut = error.message === LOGGED_OUT;
    announceStale(error.message);
  }
}

async function refresh() {
  const began = performance.now();
  if (!document.hidden) await update();
  // A slow server is asked less often: it may be the one in trouble.
  setTimeout(refresh, Math.max(REFRESH_MS, Math.min(4 * (performance.now() - began), PATIENCE_MS)));
}

function markWide() {
  for (const box of all(".bb-scroll")) box.classList.toggle("bb-wide", box.scrollWidth > box.clientWidth + 1);
}

function prepare() {
  const every = document.getElementById("bb-all");
  if (every) {
    every.hidden = false;
    every.checked = ticks().every((box) => box.checked);
  }
  markWide();
  for (const each of all("[data-left]:not([data-ends])")) each.dataset.ends = performance.now() + 1000 * each.dataset.left;
}

function countDown() {
  for (const each of all("[data-ends]")) {
    const seconds = Math.max(0, Math.ceil((each.dataset.ends - performance.now()) / 1000));
    if (seconds < 120 && !hasSelection(each)) each.textContent = `${seconds} s`;
  }
}

// Forms.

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

// A reason and a duration outlast a search, a filter or a login, until a switch has used them.
function keepTyping(boxes) {
  const draft = JSON.parse(sessionStorage.getItem("breakerboard"));
  const isUsed = document.querySelector(".messagelist .success, .bb-message.success");
  if (draft?.path === location.pathname && !isUsed) boxes.forEach((box, index) => (box.value ||= draft.texts[index] ?? ""));
  addEventListener("pagehide", () => sessionStorage.setItem("breakerboard", JSON.stringify({ path: location.pathname, texts: boxes.map((box) => box.value) })));
}

dashboard.addEventListener("change", ({ target }) => {
  if (target.id === "bb-all") for (const box of ticks()) box.checked = target.checked;
});
dashboard.addEventListener("click", (event) => {
  // The first half of a double click may have been on a link of the page before this one.
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});
dashboard.addEventListener("submit", (event) => {
  if (!isLoggedOut || event.target.method !== "post") return;
  event.preventDefault();
  alert("Nothing was changed, because you are logged out. Reload the page to log in.");
});
// Django refuses a form of more than 1,000 fields, so the ticked breakers go in one.
document.getElementById("bb-switch")?.addEventListener("formdata", ({ formData }) => {
  if (ticked().length) formData.set("_selected_action", ticked().join("\n"));
});
showChanges.addEventListener("click", acknowledge);
addEventListener("pointermove", () => (isPointerResting = false));
addEventListener("resize", markWide);
prepare();
setInterval(countDown, 250);
for (const form of all("#bb-rule")) previewAsTyped(form);
if (dashboard.querySelector("[data-live]:not([data-live=banners])")) {
  document.getElementById("bb-refresh").hidden = false;
  setTimeout(refresh, REFRESH_MS);
}
keepTyping(all("#bb-switch input[type=text]"));
