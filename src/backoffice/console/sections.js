// Lists every page with its place in the navigation. Drawing the navigation is left to frame.js.

import { bindingsPage, exchangesPage, virtualHostsPage } from "./pages/amqp.js";
import { backlogPage } from "./pages/backlog.js";
import { backlogsPage } from "./pages/backlogs.js";
import { clusterPage } from "./pages/cluster.js";
import { connectionPage } from "./pages/connection.js";
import { closedConnectionsPage, connectionsPage } from "./pages/connections.js";
import { definitionsPage } from "./pages/definitions.js";
import { familiesPage } from "./pages/families.js";
import { lastValuesPage } from "./pages/last-values.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { publishPage } from "./pages/publish.js";
import { streamPage } from "./pages/stream.js";
import { streamsPage } from "./pages/streams.js";
import { subscriptionsPage } from "./pages/subscriptions.js";
import { tailPage } from "./pages/tail.js";
import { usersPage } from "./pages/users.js";

/** @import { View } from "./types.js" */
/** @import { icon } from "./widgets.js" */
/**
 * @typedef {object} Page
 * @property {string} path
 * @property {() => View} open
 * @property {string} [tab]
 * @property {boolean} [isDetail] it is about one thing, and writes its own heading
 * @property {boolean} [needsAdministrator]
 */
/** @typedef {{title: string, icon: Parameters<typeof icon>[0], pages: Page[]}} Section */

/** @type {Section[]} */
export const SECTIONS = [
  { title: "Overview", icon: "overview", pages: [{ path: "", open: overviewPage }] },
  {
    title: "Connections",
    icon: "connections",
    pages: [
      { path: "connections", tab: "Open", open: connectionsPage },
      { path: "connections/closed", tab: "Recently closed", open: closedConnectionsPage },
      { path: "connections/show", isDetail: true, open: connectionPage },
    ],
  },
  {
    title: "Subjects and channels",
    icon: "subjects",
    pages: [
      { path: "families", tab: "Families", open: familiesPage },
      { path: "subscriptions", tab: "Subscriptions", open: subscriptionsPage },
      { path: "last-values", tab: "Last values", open: lastValuesPage, needsAdministrator: true },
      { path: "tail", tab: "Live tail", open: tailPage, needsAdministrator: true },
      { path: "publish", tab: "Publish", open: publishPage, needsAdministrator: true },
      { path: "policies", tab: "Policies", open: policiesPage },
    ],
  },
  {
    title: "Backlogs",
    icon: "backlogs",
    pages: [
      { path: "backlogs", open: backlogsPage },
      { path: "backlogs/show", isDetail: true, open: backlogPage },
    ],
  },
  {
    title: "Streams",
    icon: "streams",
    pages: [
      { path: "streams", open: streamsPage },
      { path: "streams/show", isDetail: true, open: streamPage },
    ],
  },
  {
    title: "AMQP",
    icon: "amqp",
    pages: [
      { path: "exchanges", tab: "Exchanges", open: exchangesPage },
      { path: "bindings", tab: "Bindings", open: bindingsPage },
      { path: "virtual-hosts", tab: "Virtual hosts", open: virtualHostsPage },
    ],
  },
  { title: "Cluster", icon: "cluster", pages: [{ path: "cluster", open: clusterPage }] },
  { title: "Users", icon: "users", pages: [{ path: "users", open: usersPage }] },
  {
    title: "Definitions",
    icon: "definitions",
    pages: [{ path: "definitions", open: definitionsPage, needsAdministrator: true }],
  },
];
