// The form for a user.

import { send } from "../api.js";
import { edit } from "../dialog.js";
import { checkbox, field, fieldGroup, fieldRow, input, numberIn, select } from "../forms.js";
import { loadSession, session, signIn } from "../session.js";
import { listsEditor, patternsEditor } from "./permissions.js";

/** @import { Patterns, User } from "../types.js" */

const ROLES = { client: "Client: no console", monitor: "Monitor: may look", administrator: "Administrator" };

/**
 * @param {string} regex
 * @returns {Patterns}
 */
const allThree = (regex) => ({ configure: regex, write: regex, read: regex });

/** What the broker gives a new user of each kind. */
const CLIENT_RIGHTS = { read: "-", write: "-", amqp: { "/": allThree("^amq\\.gen-") } };
const ADMINISTRATOR_RIGHTS = { read: "0x01-0xff,*", write: "0x01-0xff,*", amqp: { "*": allThree(".*") } };

/** @param {string} name */
export const userPath = (name) => `users/${encodeURIComponent(name)}`;

/** @param {User} user */
export const roleOf = (user) => (user.admin ? "administrator" : user.monitor ? "monitor" : "client");

/** @param {User} [existing] */
export function editUser(existing) {
  const name = input({ required: true, value: existing?.name, disabled: Boolean(existing) });
  const password = input({ type: "password", required: !existing, autocomplete: "new-password" });
  const role = select(ROLES, existing ? roleOf(existing) : session?.guest ? "administrator" : "client");
  const limit = input({ type: "number", min: 1, placeholder: "no limit", value: existing?.max_connections });
  const disabled = checkbox(existing?.disabled);
  const [lists, patterns] = [listsEditor(), patternsEditor()];

  // A new user's rights follow its role, except for those that have been edited.
  function suggestRights() {
    const rights = existing ?? (role.value === "administrator" ? ADMINISTRATOR_RIGHTS : CLIENT_RIGHTS);
    lists.suggest(rights);
    patterns.suggest(rights.amqp);
  }
  role.onchange = suggestRights;
  suggestRights();

  async function run() {
    const withdrawn = Object.fromEntries(Object.keys(existing?.amqp ?? {}).map((host) => [host, null]));
    const fields = {
      name: name.value,
      password: password.value || undefined,
      admin: role.value === "administrator",
      monitor: role.value === "monitor",
      disabled: disabled.checked,
      max_connections: numberIn(limit) ?? null,
      ...lists.value(),
      amqp: { ...withdrawn, ...patterns.value() },
    };
    /** @type {User} */
    const saved = await (existing ? send("PATCH", userPath(existing.name), fields) : send("POST", "users", fields));
    // The change may have ended the session that made it.
    const isOwnLogin = saved.guest_ended || saved.name === session?.name;
    const maySignIn = fields.password && !saved.disabled && roleOf(saved) !== "client";
    await (isOwnLogin && maySignIn ? signIn(saved.name, password.value) : loadSession());
    return `${existing ? "Saved" : "Added"} ${saved.name}`;
  }

  const content = [
    fieldRow(field("Name", name), field("Password", password, existing && "Leave it empty to keep the old one.")),
    fieldRow(field("Role", role), field("Most connections", limit)),
    existing && field("Disabled", disabled, "Closes its connections, and stops its durables from collecting."),
    fieldGroup("Subjects and channels", lists.content),
    fieldGroup("AMQP", patterns.content),
  ];
  edit({ title: existing ? `Edit ${existing.name}` : "Add user", content, verb: "Save user", run });
}
