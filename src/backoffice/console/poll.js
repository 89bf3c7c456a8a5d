// Refreshes the page that is shown, and nothing while the tab is hidden.

/** @import { View } from "./types.js" */

const INTERVAL_MS = 1500;

/** @type {{view: View, report: (error: unknown) => void} | undefined} */
let watched;
/** @type {Promise<unknown>} */
let underWay = Promise.resolve();
let timer = 0;
let round = 0;
let changesUnderWay = 0;

/**
 * @param {View} view
 * @param {(error: unknown) => void} report hears how each refresh went: null if well
 */
export function watch(view, report) {
  watched = { view, report };
  refresh();
}

/** @param {boolean} [afresh] whether the user has asked for it */
export function refresh(afresh = true) {
  clearTimeout(timer);
  const thisRound = ++round;
  if (!watched?.view.refresh || document.hidden || changesUnderWay > 0) return;
  const { report } = watched;
  /** @param {unknown} error */
  const finish = (error) => {
    if (thisRound !== round) return;
    timer = setTimeout(refresh, INTERVAL_MS, false);
    report(error);
  };
  underWay = watched.view.refresh(afresh).then(() => finish(null), finish);
}

/**
 * Makes a change between two refreshes, so that no refresh asks for what the change removes.
 * @template T
 * @param {() => Promise<T>} change
 */
export async function betweenRefreshes(change) {
  changesUnderWay++;
  try {
    await underWay;
    return await change();
  } finally {
    changesUnderWay--;
    refresh();
  }
}

document.addEventListener("visibilitychange", () => refresh(false));
