// Builds and updates elements. A string always becomes a text node, so a job's name can never inject markup.

import { visible } from "./format.js";

const SVG = "http://www.w3.org/2000/svg";
const HANDLERS = ["onclick", "onsubmit", "oninput"];

const isPresent = (value) => value !== null && value !== undefined && value !== false;

const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter(isPresent)
    .map((child) => (child instanceof Node ? child : new Text(visible(String(child)))));

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : visible(String(value)));
  }
  for (const node of nodesOf(children)) element.append(node);
  return element;
}

/** Makes an HTML element. Children may be nested in arrays. Any null or false child or attribute is left out. */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

/** `update` reuses a node for one of the same kind. Give an element a `data-key` to tell it from its siblings. */
const kindOf = (node) => `${node.nodeName} ${node.getAttribute?.("data-key") ?? ""}`;

/** Gives the parent these children. Existing nodes are reused, which preserves the focus and the selection. */
export function update(parent, ...children) {
  const present = Map.groupBy([...parent.childNodes], kindOf);
  const nodes = nodesOf(children).map((wanted) => patch(present.get(kindOf(wanted))?.shift(), wanted));
  for (const node of [...present.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(node, wanted) {
  if (!node) return wanted;
  if (node instanceof Text) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = wanted[name];
  update(node, [...wanted.childNodes]);
  return node;
}
