// The form for a user.

import { get, send } from "../api.js";
import { edit } from "../dialog.js";
import { h } from "../dom.js";
import { checkbox, field, fieldGroup, fieldRow, input, numberIn, select } from "../forms.js";
import { loadSession, session, signIn } from "../session.js";
import { code } from "../widgets.js";
import { listsEditor, patternsEditor } from "./permissions.js";

/** @import { Patterns, User } from "../types.js" */
/** @typedef {Pick<User, "read" | "write" | "amqp">} Rights */

const ROLES = { client: "Client: no console", monitor: "Monitor: may look", administrator: "Administrator" };

/**
 * @param {string} regex
 * @returns {Patterns}
 */
const allThree = (regex) => ({ configure: regex, write: regex, read: regex });

/**
 * What the broker gives a new user of each role.
 * @type {Record<string, Rights>}
 */
const DEFAULT_RIGHTS = {
  client: { read: "-", write: "-", amqp: { "/": allThree("^amq\\.gen-") } },
  monitor: { read: "-", write: "-", amqp: {} },
  administrator: { read: "0x01-0xff,*", write: "0x01-0xff,*", amqp: { "*": allThree(".*") } },
};

/** @param {string} name */
export const userPath = (name) => `users/${encodeURIComponent(name)}`;

/** @param {User} user */
export const roleOf = (user) => (user.admin ? "administrator" : user.monitor ? "monitor" : "client");

/**
 * The entries of `now` that differ from those of `before`.
 * @param {Record<string, unknown>} before
 * @param {Record<string, unknown>} now
 */
const changed = (before, now) => Object.fromEntries(Object.entries(now).filter(([key, it]) => it !== before[key]));

/**
 * @param {Patterns} one
 * @param {Patterns | undefined} other
 */
const isSame = (one, other) => other && Object.keys(changed(other, one)).length === 0;

/**
 * Keeps those of a new client's patterns whose rights an administrator has already.
 * @param {User} user
 * @returns {Rights["amqp"]}
 */
function keptOnDemotion({ amqp }) {
  const old = amqp["/"] ?? amqp["*"] ?? allThree("");
  const names = ["amq.gen-", "amq.gen-0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ-abcdefghijklmnopqrstuvwxyz_"];
  /** @param {string} regex */
  function kept(regex) {
    try {
      return regex && names.every((name) => new RegExp(regex).test(name)) ? "^amq\\.gen-" : "";
    } catch {
      // The browser cannot read every pattern that the broker can, and the broker decides.
      return "";
    }
  }
  const patterns = { configure: kept(old.configure), write: kept(old.write), read: kept(old.read) };
  return Object.values(patterns).some(Boolean) ? { "/": patterns } : {};
}

/**
 * The rights that the broker leaves a user in a role, if the request names none.
 * @param {User | undefined} user
 * @param {string} role
 * @returns {Rights}
 */
function rightsAs(user, role) {
  if (user?.admin && role === "client") return { ...DEFAULT_RIGHTS.client, amqp: keptOnDemotion(user) };
  if (!user || (user.admin && role === "monitor")) return DEFAULT_RIGHTS[role];
  if (role !== "monitor" || user.monitor) return user;
  const given = Object.entries(user.amqp).filter(([host, it]) => !isSame(it, DEFAULT_RIGHTS.client.amqp[host]));
  return { ...user, amqp: Object.fromEntries(given) };
}

/**
 * The `amqp` of a request that makes the form's edits, and no other change. The API replaces a host's three patterns
 * together, so those that were not edited are taken from the user as it is now.
 * @param {Rights["amqp"]} shown
 * @param {Rights["amqp"]} edited
 * @param {Rights["amqp"]} current
 */
function hostChanges(shown, edited, current) {
  const withdrawn = Object.keys(shown).filter((host) => !Object.hasOwn(edited, host));
  const touched = Object.entries(edited).filter(([host, it]) => !isSame(it, shown[host]));
  return Object.fromEntries([
    ...withdrawn.map((host) => [host, null]),
    ...touched.map(([host, it]) => [host, { ...current[host], ...changed(shown[host] ?? {}, it) }]),
  ]);
}

/**
 * Shows a user's topic permissions, since they can explain a refusal. Saving leaves them as they are.
 * @param {User} user
 */
function topicPermissions({ topics }) {
  const lines = Object.entries(topics).flatMap(([host, exchanges]) =>
    Object.entries(exchanges).map(([exchange, { write, read }]) =>
      h("p", {}, code(exchange), " in ", code(host), ": write ", code(write || "^$"), ", read ", code(read || "^$")),
    ),
  );
  return lines.length > 0 && fieldGroup("Topic permissions", lines);
}

/** @param {User} [existing] */
export function editUser(existing) {
  const name = input({ required: true, value: existing?.name, disabled: Boolean(existing) });
  const password = input({ type: "password", required: !existing, autocomplete: "new-password" });
  const role = select(ROLES, existing ? roleOf(existing) : session?.guest ? "administrator" : "client");
  const limit = input({ type: "number", min: 1, placeholder: "no limit", value: existing?.max_connections });
  const disabled = checkbox(existing?.disabled);
  const [lists, patterns] = [listsEditor(), patternsEditor()];

  // The rights follow the role, except for those that have been edited.
  function suggestRights() {
    const rights = rightsAs(existing, role.value);
    lists.suggest(rights);
    patterns.suggest(rights.amqp);
  }
  role.onchange = suggestRights;
  suggestRights();

  const roleFields = () => ({ admin: role.value === "administrator", monitor: role.value === "monitor" });
  const otherFields = () => ({
    password: password.value || undefined,
    disabled: disabled.checked,
    max_connections: numberIn(limit) ?? null,
    ...lists.value(),
  });

  const add = () =>
    send("POST", "users", { name: name.value, ...roleFields(), ...otherFields(), amqp: patterns.value() });

  /**
   * Sends only what was edited, so that what somebody else has changed since the form opened stays.
   * @param {User} user
   */
  async function change(user) {
    const [path, shown] = [userPath(user.name), rightsAs(user, role.value)];
    const [isNewRole, now] = [role.value !== roleOf(user), await get(path)];
    return send("PATCH", path, {
      ...(isNewRole && roleFields()),
      ...changed({ ...user, read: shown.read, write: shown.write }, otherFields()),
      amqp: hostChanges(shown.amqp, patterns.value(), (isNewRole ? rightsAs(now, role.value) : now).amqp),
    });
  }

  async function run() {
    /** @type {User} */
    const saved = await (existing ? change(existing) : add());
    // The change may have ended the session that made it.
    const isOwnLogin = saved.guest_ended || saved.name === session?.name;
    const maySignIn = password.value && !saved.disabled && roleOf(saved) !== "client";
    await (isOwnLogin && maySignIn ? signIn(saved.name, password.value) : loadSession());
    return `${existing ? "Saved" : "Added"} ${saved.name}`;
  }

  const content = [
    fieldRow(field("Name", name), field("Password", password, existing && "Leave it empty to keep the old one.")),
    fieldRow(field("Role", role), field("Most connections", limit)),
    existing && field("Disabled", disabled, "Closes its connections, and stops its durables from collecting."),
    fieldGroup("Subjects and channels", lists.content),
    fieldGroup("AMQP", patterns.content),
    existing && topicPermissions(existing),
  ];
  edit({ title: existing ? `Edit ${existing.name}` : "Add user", content, verb: "Save user", run });
}
