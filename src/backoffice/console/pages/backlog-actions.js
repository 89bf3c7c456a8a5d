// The actions that an administrator can take on a backlog, each of which asks for confirmation first.

import { remove, send } from "../api.js";
import { confirm } from "../dialog.js";
import { bytes, plural } from "../format.js";
import { addressOf } from "../message.js";
import { go, href } from "../route.js";
import { code } from "../widgets.js";

/** @import { Backlog, WaitingMessage } from "../types.js" */

/** @param {Backlog} backlog */
const pathOf = (backlog) => `backlogs/${encodeURIComponent(backlog.id)}`;

/** @param {Backlog} backlog */
export const messagesPath = (backlog) => `${pathOf(backlog)}/messages`;

/** @param {Backlog} backlog */
export function purge(backlog) {
  confirm({
    title: `Purge ${backlog.name}?`,
    content: `All that waits in it is deleted for good: ${plural(backlog.waiting, "message")} just now.`,
    verb: "Purge messages",
    run: async () => `Purged ${plural((await remove(messagesPath(backlog))).removed, "message")}`,
  });
}

/** @param {Backlog} backlog */
export function deleteBacklog(backlog) {
  const consumers = backlog.kind !== "queue" && " It collects no more, and its consumers are cancelled.";
  confirm({
    title: `Delete ${backlog.name}?`,
    content: [`It is deleted for good, with ${plural(backlog.waiting, "waiting message")}.`, consumers],
    verb: "Delete backlog",
    async run() {
      await remove(pathOf(backlog));
      go(href("backlogs"));
      return `Deleted ${backlog.name}`;
    },
  });
}

/**
 * @param {Backlog} backlog
 * @param {WaitingMessage} message
 */
export function removeMessage(backlog, message) {
  confirm({
    title: "Remove this message?",
    content: [`The message of ${bytes(message.size)} to `, code(addressOf(message)), " is deleted for good."],
    verb: "Remove message",
    run: () => remove(`${messagesPath(backlog)}/${encodeURIComponent(message.id)}`).then(() => "Removed the message"),
  });
}

/**
 * @param {Backlog} backlog
 * @param {WaitingMessage} message
 */
export function sendNow(backlog, message) {
  confirm({
    title: "Send this message now?",
    content: ["The message to ", code(addressOf(message)), " waits no longer for its time."],
    verb: "Send now",
    run: () =>
      send("POST", `${pathOf(backlog)}/send-now`, { message: message.id }).then(() => "The message is due now"),
  });
}

/**
 * @param {Backlog} backlog
 * @param {WaitingMessage} [message] without one, all
 */
export function sendBack(backlog, message) {
  confirm({
    title: message ? "Send this dead letter back?" : "Send all dead letters back?",
    content: message
      ? `It leaves ${backlog.name}, and goes to ${message.returns_to}.`
      : `Each one in ${backlog.name} leaves it, and goes back to where it was given up.`,
    verb: "Send back",
    async run() {
      const { sent, left, reason } = await send("POST", `${pathOf(backlog)}/send-back`, { message: message?.id });
      const done = `Sent ${plural(sent, "message")} back`;
      if (reason) throw new Error(`${done}, and left ${left}: ${reason}`);
      return done;
    },
  });
}
