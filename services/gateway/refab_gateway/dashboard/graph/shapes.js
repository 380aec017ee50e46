// The SVG of a graph's boxes and edges.

import { tip } from "../charts.js";
import { svg } from "../dom.js";
import { countsText, number, STATES } from "../format.js";
import { COLUMN_SPACING, HEIGHT, WIDTH } from "./layout.js";

export const LABEL_LENGTH = 22;
/** A fold has the colour of the first of these states that any of its nodes is in. */
const BY_URGENCY = ["failed", "running", "held", "pending", "cancelled", "succeeded"];

export const jobPathOf = ({ id, jobs }) => `jobs/${jobs.length === 1 ? jobs[0] : id}`;

function countsOf(nodes) {
  const counts = Object.fromEntries(STATES.map((state) => [state, 0]));
  for (const { state } of nodes) counts[state] += 1;
  return counts;
}

const stateOf = ({ nodes }) => BY_URGENCY.find((state) => nodes.some((node) => node.state === state));

export function edgeShape({ from, to }) {
  const bend = (COLUMN_SPACING - WIDTH) / 2;
  const ending = to.box ? "m-5,-3l5,3l-5,3" : `h${WIDTH}`;
  const start = from.x + WIDTH;
  const d = `M${start},${from.y}C${start + bend},${from.y} ${to.x - bend},${to.y} ${to.x},${to.y}${ending}`;
  const entersGroup = from.box && from.box.key === to.box?.nodes[0].within;
  return svg("path", { class: entersGroup ? "edge holds" : "edge", d });
}

/** A node links to its job. A fold is a button, which calls `onOpen` with its box. */
export function boxShape({ box, x, y }, { label, isMarked, onOpen }) {
  const common = {
    class: `node ${stateOf(box)}${isMarked ? " marked" : ""}`,
    transform: `translate(${x} ${y - HEIGHT / 2})`,
    "data-key": box.key,
  };
  const outline = (shift) => svg("rect", { x: shift, y: -shift, width: WIDTH, height: HEIGHT, rx: 7 });
  const face = (detail) => [
    outline(0),
    svg("text", { class: "label", x: 10, y: 19 }, label),
    svg("text", { x: 10, y: 34 }, detail),
  ];
  if (box.nodes.length === 1) {
    const [node] = box.nodes;
    return svg(
      "a",
      { ...common, href: `#/${jobPathOf(node)}`, "aria-label": `${node.name}: ${node.state}` },
      tip(`${node.name}: ${node.reason?.message ?? node.state}`),
      face(node.state),
    );
  }
  const counts = countsOf(box.nodes);
  const isUniform = Object.values(counts).includes(box.nodes.length);
  const summary = `${box.title}: ${countsText(counts)}`;
  return svg(
    "g",
    { ...common, role: "button", tabindex: 0, "aria-label": summary, onclick: () => onOpen(box) },
    tip(`${summary}, from ${box.nodes[0].name} to ${box.nodes.at(-1).name}`),
    outline(4),
    face(isUniform ? countsText(counts) : `${number(box.nodes.length)} nodes`),
    !isUniform && stateBar(counts, box.nodes.length),
  );
}

function stateBar(counts, total) {
  const present = STATES.filter((state) => counts[state]);
  const least = 3; // One node among thousands must still be seen.
  let x = 10;
  return present.map((state) => {
    const length = least + (counts[state] / total) * (WIDTH - 20 - least * present.length);
    x += length;
    return svg("path", { class: `share ${state}`, d: `M${x - length},40H${x}` });
  });
}

/** Draws boxes that are too small to read as one path for each state, with the most urgent on top. */
export function distantShapes(places, isMarked) {
  const byState = Map.groupBy(places, ({ box }) => stateOf(box));
  const path = (kind, some) =>
    some.length > 0 &&
    svg("path", {
      class: `distant ${kind}`,
      d: some.map(({ x, y }) => `M${x},${y - HEIGHT / 2}h${WIDTH}v${HEIGHT}h${-WIDTH}z`).join(""),
    });
  const marked = places.filter(({ box }) => isMarked(box));
  return [path("marked", marked), BY_URGENCY.toReversed().map((state) => path(state, byState.get(state) ?? []))];
}
