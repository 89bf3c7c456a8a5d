// Builds and updates the document. Every string becomes a text node, so nothing from the broker is read as HTML.

/** @import { Child } from "./types.js" */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;

/**
 * Spells out the characters that would hide, or reorder the text around them.
 * @param {string} text
 * @param {string} [spared] those to leave as they are
 */
export function reveal(text, spared = "") {
  return text.replace(UNSEEN, (character) => {
    const code = (character.codePointAt(0) ?? 0).toString(16).toUpperCase().padStart(4, "0");
    return spared.includes(character) ? character : `‹U+${code}›`;
  });
}

/**
 * @param {Child} child
 * @param {string} [spared]
 * @returns {Node[]}
 */
function nodesOf(child, spared) {
  if (Array.isArray(child)) return child.flatMap((each) => nodesOf(each, spared));
  if (!child) return [];
  return [typeof child === "string" ? new Text(reveal(child, spared)) : child];
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {Child} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  element.append(...nodesOf(children, element.localName === "pre" ? "\n\t" : ""));
  return element;
}

/**
 * Makes an HTML element.
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * Makes an SVG element.
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces an element's children.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function put(parent, ...children) {
  parent.replaceChildren(...nodesOf(children));
}

/**
 * Makes an element's children look like these, but keeps the nodes that it has, and so the focus and any selection.
 * Nodes are paired by tag and `data-key`. Of the handlers, only `onclick` is carried over.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, nodesOf(children));
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    const heir = focused.isConnected ? focused : parent.closest("[tabindex]");
    if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
  }
}

/** @param {Node} node */
function identity(node) {
  return `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;
}

/**
 * @param {Element} parent
 * @param {Node[]} wanted
 */
function patchChildren(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((model) => {
    const node = spare.get(identity(model))?.shift();
    if (node) patchNode(node, model);
    return node ?? model;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

/**
 * @param {Node} node
 * @param {Node} model
 */
function patchNode(node, model) {
  if (node instanceof Element && model instanceof Element) {
    for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of model.attributes) {
      if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    }
    if (node instanceof HTMLElement && model instanceof HTMLElement) node.onclick = model.onclick;
    patchChildren(node, [...model.childNodes]);
  } else if (node.nodeValue !== model.nodeValue) {
    node.nodeValue = model.nodeValue;
  }
}
