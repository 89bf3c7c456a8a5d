// What the API gives, as far as the console uses it. Only the type checker reads this file.

export type List<T> = { items: T[]; total: number };
export type Query = Record<string, string | number | boolean | null | undefined>;
export type Session = { name: string; role: "administrator" | "monitor"; guest: boolean };

export type Alarm = { level: "critical" | "warning" | "notice"; kind: string; text: string; remedy: string };

export interface Overview {
  version: string;
  started_at: number;
  alarms: Alarm[];
  slowest: Connection[];
  largest: Backlog[];
  limits: { memory_bytes: number; connections: number };
  now: Sample;
}

export interface Sample {
  at: number;
  messages_in: number;
  bytes_in: number;
  messages_out: number;
  bytes_out: number;
  dropped: Record<"shed" | "expired" | "replaced" | "backlog_full" | "unroutable" | "cycle" | "lost", number>;
  dead: Record<"expired" | "max_deliveries" | "rejected" | "overflow", number>;
  refused: Record<"forbidden" | "backlog_full" | "disk_full" | "other", number>;
  connections: number;
  congested_connections: number;
  subscriptions: number;
  backlogs: number;
  waiting: number;
  waiting_bytes: number;
  scheduled: number;
  unacknowledged: number;
  memory_bytes: number;
  resident_bytes: number;
  disk_bytes: number;
  disk_free_bytes: number;
  syncs: number;
  sync_seconds: number;
  shards: { node?: string; cpu_seconds: number; connections: number; messages_routed: number; memory_bytes: number }[];
  nodes?: { address: string; started_at: number }[];
}

export interface Connection {
  id: string;
  name: string | null;
  user: string;
  address: string;
  protocol: string;
  node?: string;
  shard: number;
  connected_at: number;
  subscriptions: number;
  outbox_bytes: number;
  outbox_age_seconds: number;
  missed: number;
  replaced: number;
  unacknowledged: number;
  messages_in: number;
  messages_out: number;
  publish_rate: number;
  blocked: boolean;
}

export interface ClosedConnection {
  id: string;
  name: string | null;
  user: string | null;
  address: string;
  protocol: string;
  node?: string;
  closed_at: number;
  by: "broker" | "client";
  reason: string;
  text: string;
  missed: number;
}

export interface Family {
  name: string;
  kind: string;
  node?: string;
  shard: number;
  message_rate: number;
  byte_rate: number;
}

export interface Subscription {
  connection: string;
  name: string | null;
  user: string;
  kind: string;
  filter: string;
  group: string | null;
  durable: string | null;
  delivered: number;
  unacknowledged: number;
}

export interface Message {
  subject?: string;
  channel?: string;
  virtual_host?: string;
  exchange?: string;
  routing_key?: string;
  reply?: string;
  headers: [string, string][];
  size: number;
  payload?: string;
  payload_hex?: string;
  truncated: boolean;
  persistent: boolean;
  priority: number;
  publisher: string | null;
  deliveries?: number;
  due_at?: number;
  schedule_id?: string;
  scheduled_by?: string;
  returns_to?: string | null;
  sequence?: number;
}

export type WaitingMessage = Message & { id: string; deliveries: number };
export type TailedMessage = Message & { at: number };

export type StoredMessage = Message & { sequence: number; at: number };

export interface Stream {
  name: string;
  config: {
    subjects?: string[];
    mirror?: { name: string };
    sources?: { name: string }[];
    max_msgs: number;
    max_bytes: number;
    max_age: number;
  };
  messages: number;
  bytes: number;
  last_sequence: number;
  first_at: number | null;
  last_at: number | null;
  subjects: number;
  consumers: number;
  lag: number;
  gap: { messages: number; after_sequence: number; at: number } | null;
  damage: string[];
}

export interface StreamConsumer {
  name: string;
  user: string;
  durable: boolean;
  filters: string[];
  lag: number;
  unacknowledged: number;
  redelivered: number;
  delivered_sequence: number;
  active: boolean;
}

export interface Backlog {
  id: string;
  kind: "queue" | "durable" | "amqp" | "scheduled";
  name: string;
  user?: string;
  pattern?: string;
  virtual_host?: string;
  durable?: boolean;
  waiting: number;
  waiting_bytes: number;
  delayed: number;
  next_due_at: number | null;
  behind_key: number;
  unacknowledged: number;
  leaving: number;
  consumers: number;
  missed: number;
  oldest_seconds: number | null;
  oldest_is_before_start: boolean;
  in_rate: number;
  out_rate: number;
  max_messages: number | null;
  max_bytes: number | null;
}

export type PolicyKeys = Record<string, string | number | boolean | string[]>;
export type Policy = { id: string; source: string; overridden: boolean; scope: string; policy: PolicyKeys };

export type VirtualHost = { name: string; source: string; exchanges: number; queues: number };

export interface Exchange {
  virtual_host: string;
  name: string;
  type: string;
  durable: boolean;
  auto_delete: boolean;
  internal: boolean;
  built_in: boolean;
  arguments: Record<string, unknown>;
  bindings: number;
}

export interface Binding {
  id: string;
  virtual_host: string;
  source: string;
  destination: string;
  destination_type: "queue" | "exchange";
  routing_key: string;
  arguments: Record<string, unknown>;
}

export type Patterns = Record<"configure" | "write" | "read", string>;

export interface User {
  name: string;
  admin: boolean;
  monitor: boolean;
  disabled: boolean;
  has_password: boolean;
  max_connections: number | null;
  read: string;
  read_as: string;
  write: string;
  write_as: string;
  amqp: Record<string, Patterns>;
  topics: Record<string, Record<string, { write: string; read: string }>>;
  guest_ended?: boolean;
}

export type ListReading = { read_as: string; allows: boolean | null; error: string | null };

export interface ImportReport {
  changed: Record<string, number>;
  unchanged: number;
  skipped: { what: string; why: string }[];
  notices: string[];
  guest_ended?: boolean;
}

export interface Cluster {
  is_healthy: boolean;
  copies: number;
  protocol: number;
  nodes: ClusterNode[];
  groups: ClusterGroup[];
}

export interface ClusterNode {
  address: string;
  role: "serving" | "waiting" | "starting" | "down";
  is_leaving: boolean;
  leads: number;
  keeps: number;
  release: string | null;
  latest_protocol: number | null;
  urls: string[];
  problems: string[];
}

export interface ClusterGroup {
  group: number;
  is_healthy: boolean;
  leader: string | null;
  wanted_leader: string;
  is_serving: boolean;
  term: number;
  copies: ClusterCopy[];
}

export interface ClusterCopy {
  node: string;
  state: "in_step" | "behind" | "filling" | "full" | "silent";
  is_wanted: boolean;
  lag_bytes: number;
}

// The types below are the console's own, and not the API's.

export type Child = Node | string | false | null | undefined | Child[];

/** A piece of a page. `afresh` says that the user has asked for this refresh, so rows may move. */
export type View = { content: Child; refresh?: (afresh: boolean) => Promise<unknown> };

export interface Column<T> {
  title: string;
  cell: (item: T) => Child;
  kind?: "number" | "actions" | "wide";
  /** The API's name for the order by this column. */
  sort?: string;
}
