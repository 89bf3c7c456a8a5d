// What the browser keeps for this origin alone.

/** A browser that blocks storage throws, and what would be kept then lasts until the page is closed. */
export function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}
