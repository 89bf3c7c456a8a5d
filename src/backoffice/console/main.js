// Shows the page that the address names, and says when it cannot be kept up to date.

import { Refused, Unreachable } from "./api.js";
import { closeDialogs, toasts } from "./dialog.js";
import { h, patch, put } from "./dom.js";
import { clock, reasonOf } from "./format.js";
import { heading, mayOpen, sidebar } from "./frame.js";
import { signInPage } from "./pages/sign-in.js";
import { watch } from "./poll.js";
import { currentPath, href } from "./route.js";
import { SECTIONS } from "./sections.js";
import { loadSession, session, sessionEvents } from "./session.js";
import { callout, emptyState, link } from "./widgets.js";

/** @import { Child, View } from "./types.js" */

const side = h("header", { class: "sidebar" });
const banner = h("div", { class: "banner", role: "alert" });
const main = h("main", { tabindex: -1 });
let lastHeardAt = 0;

/** @param {unknown} error null after a refresh that went well */
function report(error) {
  main.classList.toggle("stale", error instanceof Unreachable);
  if (error === null) {
    lastHeardAt = Date.now();
    patch(banner);
  } else if (error instanceof Unreachable) {
    const age = lastHeardAt > 0 && `It last answered at ${clock(lastHeardAt)}. `;
    const advice = "Check that it runs, and the network. This page keeps trying.";
    patch(banner, callout("critical", "The broker cannot be reached", [age, advice]));
  } else {
    // A cluster's node refuses in this way if it has no lease, or if a partition has no leader.
    const isUnavailable = error instanceof Refused && error.message.startsWith("unavailable:");
    const lead = isUnavailable && session && h("a", { class: "button", href: href("cluster") }, "See the cluster");
    patch(banner, callout("warning", reasonOf(error), null, lead));
    if (!(error instanceof Refused)) reportError(error);
    // The session may have ended, or its role changed. If this fails too, the next refresh tries again.
    else if (error.status === 401 || error.status === 403) loadSession().catch(() => {});
  }
}

/**
 * @param {string} title
 * @param {View} view
 * @param {Child} [above]
 */
function show(title, view, above) {
  document.title = `${title} · corecast`;
  put(main, above, view.content);
  (main.getElementsByTagName("input").namedItem("username") ?? main).focus({ preventScroll: true });
  scrollTo(0, 0);
  // A page with nothing to refresh must still notice that the broker or the session has gone.
  watch({ refresh: loadSession, ...view }, report);
}

function render() {
  closeDialogs();
  if (!main.classList.contains("stale")) patch(banner);
  side.hidden = !session;
  if (session === undefined) return show("Connecting", { content: null });
  if (session === null) return show("Sign in", signInPage());
  const path = currentPath();
  const section = SECTIONS.find(({ pages }) => pages.some((page) => page.path === path));
  const page = section?.pages.find((page) => page.path === path);
  put(side, sidebar(session, section));
  if (section && page && mayOpen(page)) return show(page.tab ?? section.title, page.open(), heading(section, page));
  const headline = page ? "This page is for administrators" : "There is no such page";
  show(headline, { content: emptyState(headline, link(href(""), "Go to the overview")) });
}

put(document.body, side, h("div", { class: "stage" }, banner, main), toasts);
addEventListener("hashchange", render);
sessionEvents.addEventListener("change", render);
render();
