"use strict";
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const main = () => document.getElementById("main");

// A file that was opened from disk may have no storage.
function kept(name, value) {
  try {
    if (value !== undefined) localStorage.setItem(name, value);
    return localStorage.getItem(name) ?? "";
  } catch {
    return value ?? "";
  }
}

function prepare() {
  for (const name of all("[name=by]")) name.value = name.defaultValue = kept("name");
}

// The value whose source is lit, where it stood in the window, and the folds that were opened for it.
let left = null;

function dim() {
  for (const lit of all(".lit")) lit.classList.remove("lit");
  for (const mark of all("mark.source")) mark.replaceWith(...mark.childNodes);
  document.getElementById("return")?.setAttribute("hidden", "");
}

function unfold(element) {
  const closed = [];
  for (let one = element.parentElement; one; one = one.parentElement) {
    if (one.matches("details:not([open])")) closed.push(one);
  }
  for (const one of closed) one.open = true;
  return closed;
}

// The server has marked each source. One that others overlap is in several pieces, side by side.
function light(id) {
  const selector = `[data-marks~="${CSS.escape(id)}"]`, first = document.querySelector(selector);
  if (!first) return null;
  const range = new Range(), mark = document.createElement("mark");
  range.setStartBefore(first);
  range.setEndAfter(all(selector, first.parentElement).at(-1));
  mark.className = "source";
  range.surroundContents(mark);
  const opened = unfold(mark), { top, bottom } = mark.getBoundingClientRect();
  const isInSight = top > 64 && bottom < innerHeight - 64;
  mark.scrollIntoView({ block: isInSight ? "nearest" : "center" });
  return opened;
}

function follow(link) {
  const top = link.getBoundingClientRect().top;
  dim();
  history[left ? "replaceState" : "pushState"](null, "", link.hash);
  left = { link, top, opened: [...(left?.opened ?? []), ...(light(link.hash.slice(1)) ?? [])] };
  link.classList.add("lit");
  const now = link.getBoundingClientRect();
  document.getElementById("return").hidden = now.top > 64 && now.bottom < innerHeight;
}

function comeBack({ link, top, opened }) {
  for (const one of opened) one.open = one.contains(link);
  link.focus({ preventScroll: true });
  // After the browser has restored its own idea of the place, which the folds may have moved.
  requestAnimationFrame(() => scrollBy(0, link.getBoundingClientRect().top - top));
}

// Show what the address names: a source, or a place that may be folded away.
function arrive() {
  const id = location.hash.slice(1), target = id && document.getElementById(id);
  if (target && unfold(target).length) target.scrollIntoView();
  else if (id && !target) light(id);
}

// Nothing moves under a person who is typing, reading a source, or about to answer.
function inUse() {
  const edited = all("input", main()).some((one) => one.checked !== one.defaultChecked || one.value !== one.defaultValue);
  const focused = main().contains(document.activeElement) && document.activeElement.form;
  return edited || focused || all("mark.source, .asking:hover").length || String(getSelection());
}

// Each fold, under a name that lasts while a page grows.
function folds() {
  const counts = new Map();
  return all("details").map((one) => {
    const id = one.closest("[id]").id;
    counts.set(id, (counts.get(id) ?? 0) + 1);
    return [`${id} ${counts.get(id)}`, one];
  });
}

async function refresh() {
  const { source, pulse } = main().dataset;
  const now = await fetch(source);
  if (!now.ok) return now.status === 401 ? "refused" : "unreachable";
  if ((await now.text()) === pulse) return;
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  if (!page.getElementById("main")?.dataset.source) return "unreachable";
  if (inUse()) return fallBehind(page);
  const wasOpen = new Map(folds().map(([name, one]) => [name, one.open]));
  for (const id of ["pages", "main"]) document.getElementById(id).replaceWith(page.getElementById(id));
  for (const [name, one] of folds()) one.open = wasOpen.get(name) ?? one.open;
  prepare();
}

async function keepFresh() {
  if (!document.hidden) showStaleness(await refresh().catch(() => "unreachable"));
  setTimeout(keepFresh, 2000);
}

addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link?.matches(".value[href^='#']") && !(event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    follow(link);
  } else if (link) {
    left = null;
    dim();
  }
  if (event.target.id === "return") history.back();
  if (event.target.id === "theme") {
    const root = document.documentElement.dataset;
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = kept("theme", dark ? "light" : "dark");
  }
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    if (left && !event.repeat) history.back();
    else dim();
  } else if (event.key === "/" && !event.target.form && document.querySelector("[name=q]")) {
    event.preventDefault();
    document.querySelector("[name=q]").focus();
  }
});
addEventListener("popstate", () => {
  dim();
  if (left) comeBack(left);
  else arrive();
  left = null;
});
addEventListener("submit", (event) => event.target.by && kept("name", event.target.by.value));
addEventListener("toggle", async ({ target }) => {
  if (!target.open || !target.dataset.load) return;
  const text = await fetch(target.dataset.load).then((reply) => reply.text(), String);
  const cut = text.length > 200000;
  target.lastElementChild.textContent = cut ? `${text.slice(0, 200000)}\n… all of it: ${target.dataset.load}` : text;
}, true);

if (kept("theme")) document.documentElement.dataset.theme = kept("theme");
prepare();
for (const turn of all(".outline [aria-current]")) turn.parentElement.scrollTop = turn.offsetTop - 60;
if (location.hash) arrive();
else if (performance.getEntriesByType("navigation")[0]?.type === "navigate") {
  document.querySelector("[data-landing]")?.scrollIntoView();
}
if (main().dataset.source) {
  const address = new URL(location.href);
  address.searchParams.delete("token");  // a cookie holds it now, so a copied link will not
  history.replaceState(null, "", address);
  setTimeout(keepFresh, 2000);
}
