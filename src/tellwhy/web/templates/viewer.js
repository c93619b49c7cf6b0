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

function dim() {
  for (const lit of all(".lit")) lit.classList.remove("lit");
  for (const mark of all("mark")) {
    const parent = mark.parentNode;
    mark.replaceWith(mark.textContent);
    parent.normalize();
  }
}

// A whole value only. An amount may be written with a sign in one place and not in the other.
function find(text, needle) {
  for (const wanted of [needle, needle.replace(/^[^\d]+|[^\d]+$/g, "")].filter(Boolean)) {
    const literal = wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const match = new RegExp(`(?<![a-z\\d])${literal}(?!\\d)(\\.0+(?!\\d))?`, "i").exec(text);
    if (match) return [match.index, match.index + match[0].length];
  }
}

function light(link) {
  const { from, in: path, needle } = link.dataset;
  const places = all("[data-place]").filter((one) => one.dataset.place === from);
  const fields = places.flatMap((one) => all("[data-field]", one));
  const named = fields.filter((one) => one.dataset.field === path);
  const field = named.find((one) => find(one.textContent, needle)) ?? named[0] ?? fields[0];
  if (!field?.firstChild) return false;
  const [start, end] = find(field.textContent, needle) ?? [0, field.textContent.length];
  const range = new Range(), mark = document.createElement("mark");
  range.setStart(field.firstChild, start);
  range.setEnd(field.firstChild, end);
  range.surroundContents(mark);
  link.classList.add("lit");
  field.closest("details")?.setAttribute("open", "");
  const { top, bottom } = mark.getBoundingClientRect();
  if (top < 64 || bottom > innerHeight || field.closest("aside")) mark.scrollIntoView({ block: "center" });
  return true;
}

// Nothing moves under a person who is typing, reading a source, or about to answer.
function inUse() {
  const edited = all("input", main()).some((one) => one.checked !== one.defaultChecked || one.value !== one.defaultValue);
  const focused = main().contains(document.activeElement) && document.activeElement.form;
  return edited || focused || all("mark, .asking:hover").length || String(getSelection());
}

async function refresh() {
  const { source, pulse } = main().dataset;
  const now = await fetch(source);
  if (!now.ok) return now.status === 401 ? "refused" : "unreachable";
  if ((await now.text()) === pulse) return;
  const page = new DOMParser().parseFromString(await (await fetch(location.href)).text(), "text/html");
  if (!page.getElementById("main")?.dataset.source) return "unreachable";
  if (inUse()) return fallBehind(page);
  const place = (one) => `${one.closest("[id]").id} ${one.firstElementChild.textContent}`;
  const opened = new Set(all("details[open]").map(place));
  for (const id of ["pages", "main"]) document.getElementById(id).replaceWith(page.getElementById(id));
  for (const one of all("details")) one.open = opened.has(place(one));
  prepare();
}

async function keepFresh() {
  if (!document.hidden) showStaleness(await refresh().catch(() => "unreachable"));
  setTimeout(keepFresh, 2000);
}

addEventListener("click", (event) => {
  const link = event.target.closest("a.value");
  if (link || event.target.closest("a")) dim();
  if (link && light(link)) event.preventDefault();
  if (event.target.id === "theme") {
    const root = document.documentElement.dataset;
    const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.theme = kept("theme", dark ? "light" : "dark");
  }
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    document.querySelector(".lit")?.scrollIntoView({ block: "nearest" });
    dim();
  } else if (event.key === "/" && !event.target.form && document.querySelector("[name=q]")) {
    event.preventDefault();
    document.querySelector("[name=q]").focus();
  }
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
if (main().dataset.source) {
  const address = new URL(location.href);
  address.searchParams.delete("token");  // a cookie holds it now, so a copied link will not
  history.replaceState(null, "", address);
  setTimeout(keepFresh, 2000);
}
