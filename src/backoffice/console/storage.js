// Gives access to the browser's local storage, which only this origin can read.

/** A browser that blocks storage throws an error. Values then last only until the page is closed. */
export function storage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}
