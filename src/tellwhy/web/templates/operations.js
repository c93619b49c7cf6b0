"use strict";

// `why` is one of the reasons in #stale, or nothing if the page is up to date.
function showStaleness(why) {
  for (const one of document.querySelectorAll("#stale > *")) one.hidden = one.dataset.why !== why;
}

// The page is in use, so it stays as it is. But a request that has closed can no longer be answered.
function fallBehind(page) {
  for (const card of document.querySelectorAll(".asking[id]")) {
    if (page.getElementById(card.id)) continue;
    card.classList.add("closed");
    for (const button of card.querySelectorAll("button")) button.disabled = true;
  }
  return "behind";
}

addEventListener("click", (event) => event.target.matches("#stale button") && location.replace(location.href.split("#")[0]));
