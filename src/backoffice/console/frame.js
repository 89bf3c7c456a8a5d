// Draws what surrounds a page: the navigation, the heading and the tabs. The content is left to the page.

import { toast } from "./dialog.js";
import { h } from "./dom.js";
import { reasonOf } from "./format.js";
import { betweenRefreshes } from "./poll.js";
import { href } from "./route.js";
import { SECTIONS } from "./sections.js";
import { isAdministrator, signOut } from "./session.js";
import { themeSwitch } from "./theme.js";
import { button, detail, icon } from "./widgets.js";

/** @import { Page, Section } from "./sections.js" */
/** @import { Session } from "./types.js" */

/** @param {Page} page */
export const mayOpen = (page) => !page.needsAdministrator || isAdministrator();

/**
 * @param {Session} session
 * @param {Section | undefined} current
 */
export function sidebar(session, current) {
  const links = SECTIONS.filter(({ pages }) => mayOpen(pages[0])).map((section) => {
    const attributes = { href: href(section.pages[0].path), "aria-current": section === current && "page" };
    return h("a", attributes, icon(section.icon), section.title);
  });
  const leave = () => betweenRefreshes(signOut).catch((error) => toast(reasonOf(error)));
  return [
    h("a", { class: "brand", href: href("") }, h("img", { src: "console/favicon.svg", alt: "" }), "corecast"),
    h("nav", { "aria-label": "Sections" }, links),
    h(
      "div",
      { class: "account" },
      h("p", {}, h("b", {}, session.name), detail(isAdministrator() ? "administrator" : "monitor, read-only")),
      themeSwitch(),
      !session.guest && button("Sign out", leave),
    ),
  ];
}

/**
 * @param {Section} section
 * @param {Page} current
 */
export function heading(section, current) {
  if (current.isDetail) return h("a", { class: "back", href: href(section.pages[0].path) }, `← ${section.title}`);
  const tabs = section.pages
    .filter((page) => page.tab && mayOpen(page))
    .map((page) => h("a", { href: href(page.path), "aria-current": page === current && "page" }, page.tab));
  return [h("h1", {}, section.title), tabs.length > 0 && h("nav", { class: "tabs", "aria-label": "Pages" }, tabs)];
}
