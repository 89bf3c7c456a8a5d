// Formats numbers and times as text.

const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const SHORT = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3, notation: "compact" });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium" });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/** @param {number} number */
export const count = (number) => WHOLE.format(number);

/** @param {number} number */
export const short = (number) => SHORT.format(Math.round(number * 100) / 100);

/** @param {number} perSecond */
export const rate = (perSecond) => `${short(perSecond)}/s`;

/** @param {number} share of 1 */
export const percent = (share) => `${count(share * 100)}%`;

/** @param {number} at milliseconds since 1970 */
export const clock = (at) => CLOCK.format(at);

/** @param {number} at milliseconds since 1970 */
export const day = (at) => DAY.format(at);

/** @param {number} at milliseconds since 1970 */
export const moment = (at) => `${day(at)} ${clock(at)}`;

/**
 * @param {number} number
 * @param {string} noun
 */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), BYTE_UNITS.length - 1);
  return `${ROUGH.format(power ? size / 1024 ** power : Math.round(size))} ${BYTE_UNITS[power]}`;
}

/** @param {number} perSecond */
export const byteRate = (perSecond) => `${bytes(perSecond)}/s`;

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.floor(seconds);
  if (seconds < 1) return `${ROUGH.format(Math.round(seconds * 1e5) / 100)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 60) return `${whole} s`;
  if (seconds < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (seconds < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor(whole / 60) % 60} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor(whole / 3600) % 24} h`;
}

/**
 * Formats a hex dump. Each line has an offset, 16 bytes, and those of the bytes that are printable.
 * @param {string} hex
 */
export function hexDump(hex) {
  const lines = (hex.match(/.{1,32}/g) ?? []).map((line, index) => {
    const pairs = line.match(/../g) ?? [];
    const text = String.fromCharCode(...pairs.map((pair) => parseInt(pair, 16))).replace(/[^ -~]/g, ".");
    return `${(index * 16).toString(16).padStart(6, "0")}  ${pairs.join(" ").padEnd(47)}  ${text}`;
  });
  return lines.join("\n");
}

/** @param {string} protocol as the API names it */
export const protocolName = (protocol) => (protocol === "native" ? protocol : protocol.toUpperCase());

/** @param {string} exchange */
export const exchangeName = (exchange) => exchange || "(default)";

/**
 * Makes a sentence of one of the broker's reasons, which start in lower case and have no full stop.
 * @param {string} text
 */
export const sentence = (text) => text.replace(/^[a-z]+\b/, (word) => word[0].toUpperCase() + word.slice(1));

/** @param {unknown} error */
export const reasonOf = (error) => sentence(error instanceof Error ? error.message : String(error));

/**
 * Gives a shard's number, and in a cluster its node too.
 * @param {{shard: number, node?: string}} place
 */
export const shardName = ({ shard, node }) => (node ? `${shard} on ${node}` : String(shard));
