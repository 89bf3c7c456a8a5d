// The address's fragment, such as `#/backlogs?sort=oldest`, holds all that a bookmark needs.

import { withQuery } from "./api.js";

/** @import { Backlog, Query } from "./types.js" */

function current() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/) ?? [];
  return { path, query: new URLSearchParams(query) };
}

export const currentPath = () => current().path;

/** @param {string} name */
export const parameter = (name) => current().query.get(name);

/**
 * @param {string} path
 * @param {Query} [query]
 */
export const href = (path, query = {}) => withQuery(`#/${path}`, query);

/** @param {string} id */
export const connectionHref = (id) => href("connections/show", { id });

/**
 * Links to a backlog by its name, which stays valid after a restart and while a queue is empty.
 * @param {Pick<Backlog, "kind" | "name" | "user" | "virtual_host">} backlog
 */
export const backlogHref = ({ kind, name, user, virtual_host }) =>
  href("backlogs/show", { kind, name, user, virtual_host });

/** @param {string} name */
export const streamHref = (name) => href("streams/show", { name });

/**
 * Records a change within the page in the address, without adding a step to the browser's history.
 * @param {Query} changes
 */
export function remember(changes) {
  const { path, query } = current();
  history.replaceState(null, "", href(path, { ...Object.fromEntries(query), ...changes }));
}

/**
 * Opens a page at once, where setting the fragment would leave the old one a moment to ask for what is gone.
 * @param {string} target
 */
export function go(target) {
  history.pushState(null, "", target);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
