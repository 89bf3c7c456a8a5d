// Calls the broker's JSON API. Showing its replies and refusals is left to the pages.

import { storage } from "./storage.js";

/** @import { Query } from "./types.js" */

/** A read that takes longer counts as no answer. A change may take as long as it needs. */
const READ_PATIENCE_MS = 8000;

const SECRET_KEY = "corecast-session-secret";

/** The session needs this secret beside its cookie, which other programs on the broker's host are sent too. */
const secret = storage()?.getItem(SECRET_KEY) ?? crypto.getRandomValues(new Uint32Array(8)).join("-");
storage()?.setItem(SECRET_KEY, secret);

/** The error for a request that the broker has answered with a refusal. */
export class Refused extends Error {
  /**
   * @param {number} status
   * @param {string} reason
   */
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export class Unreachable extends Error {
  message = "the broker does not answer; check that it runs, and try again";
}

/**
 * Builds a query string, leaving out the values that are null or undefined.
 * @param {string} path
 * @param {Query} query
 */
export function withQuery(path, query) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const pairs = given.map(([name, value]) => `${name}=${encodeURIComponent(String(value))}`);
  return pairs.length ? `${path}?${pairs.join("&")}` : path;
}

/**
 * Sends and returns JSON as text, which keeps numbers that JavaScript would round.
 * @param {string} method
 * @param {string} path beneath `api/`
 * @param {string} [body]
 */
export async function exchangeText(method, path, body) {
  // The first header keeps the browser's own login dialog away.
  const headers = { "X-Requested-With": "corecast", "X-Session-Secret": secret, "Content-Type": "application/json" };
  const signal = method === "GET" ? AbortSignal.timeout(READ_PATIENCE_MS) : null;
  let response, text;
  try {
    response = await fetch(`api/${path}`, { method, headers, body, signal });
    text = await response.text();
  } catch {
    throw new Unreachable();
  }
  if (response.ok) return text;
  // An error page in any other form comes from a proxy, and not from the broker.
  if (!response.headers.get("Content-Type")?.includes("json")) throw new Unreachable();
  throw new Refused(response.status, JSON.parse(text).error);
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function send(method, path, body) {
  return JSON.parse((await exchangeText(method, path, body && JSON.stringify(body))) || "null");
}

/**
 * @param {string} path
 * @param {Query} [query]
 */
export const get = (path, query = {}) => send("GET", withQuery(path, query));

/**
 * @param {string} path
 * @param {Query} [query]
 */
export const remove = (path, query = {}) => send("DELETE", withQuery(path, query));
