// Keeps track of who is signed in. Asking for the password is left to the sign-in page.

import { get, remove, send } from "./api.js";

/** @import { Session } from "./types.js" */

/**
 * The user who is signed in. It is null if nobody is, and undefined until the broker has said.
 * @type {Session | null | undefined}
 */
export let session;

/** Sends the event `change` when the user or the role changes. */
export const sessionEvents = new EventTarget();

/** @param {Session | null} next */
function become(next) {
  if (JSON.stringify(next) === JSON.stringify(session)) return;
  session = next;
  sessionEvents.dispatchEvent(new Event("change"));
}

export const isAdministrator = () => session?.role === "administrator";

export async function loadSession() {
  become(await get("session"));
}

/**
 * @param {string} name
 * @param {string} password
 */
export async function signIn(name, password) {
  become(await send("POST", "session", { name, password }));
}

export async function signOut() {
  await remove("session");
  await loadSession();
}
