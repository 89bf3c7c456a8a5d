// The list of users.

import { remove } from "../api.js";
import { confirm } from "../dialog.js";
import { h, reveal } from "../dom.js";
import { count, plural } from "../format.js";
import { pagedList } from "../list.js";
import { loadSession, session } from "../session.js";
import { actions } from "../table.js";
import { adminButton, badge, button, callout, code, detail, emptyState, muted } from "../widgets.js";
import { editUser, roleOf, userPath } from "./user-editor.js";

/** @import { Column, User, View } from "../types.js" */

const SHOWN_ITEMS = 12;

/**
 * @param {string} list
 * @param {string} reading
 */
function accessList(list, reading) {
  if (list === "-") return muted("nothing");
  const items = list.split(",");
  const more = items.length > SHOWN_ITEMS && muted(`and ${count(items.length - SHOWN_ITEMS)} more`);
  return h("span", { class: "chips", title: reveal(reading) }, items.slice(0, SHOWN_ITEMS).map(code), more);
}

/** @param {User} user */
function hosts({ amqp }) {
  const names = Object.keys(amqp).map((name) => (name === "*" ? "every one" : code(name)));
  return names.length ? h("span", { class: "chips" }, names) : muted("none");
}

/** @type {Column<User>[]} */
const COLUMNS = [
  {
    title: "User",
    cell: (it) => [
      h("b", {}, it.name),
      it.disabled && badge("disabled", "critical"),
      !it.has_password && badge("no password", "warning"),
      it.max_connections !== null && detail(`at most ${plural(it.max_connections, "connection")}`),
    ],
  },
  { title: "Role", cell: (it) => badge(roleOf(it), it.admin ? "notice" : "plain") },
  { title: "May read", cell: (it) => accessList(it.read, it.read_as) },
  { title: "May write", cell: (it) => accessList(it.write, it.write_as) },
  { title: "Virtual hosts", cell: hosts },
];

/** @param {User} user */
function buttons(user) {
  const question = {
    title: `Remove ${user.name}?`,
    content: "Its connections are closed, and its durables are deleted with their messages. To keep those, disable it.",
    verb: "Remove user",
    async run() {
      await remove(userPath(user.name));
      await loadSession();
      return `Removed ${user.name}`;
    },
  };
  return [button("Edit", () => editUser(user)), button("Remove", () => confirm(question), "danger")];
}

/** @returns {View} */
export function usersPage() {
  const list = pagedList({
    label: "Users",
    path: "users",
    buttons: adminButton("Add user", () => editUser(), "primary"),
    columns: [...COLUMNS, ...actions(buttons)],
    key: (it) => it.name,
    empty: () => emptyState("No users", "Add an administrator first, and then a user for each application."),
  });
  const open = "Until there is an administrator, every program on the broker's machine gets in as guest";
  const advice = "Adding one ends that, and closes guest's connections.";
  return { ...list, content: [session?.guest && callout("notice", open, advice), list.content] };
}
