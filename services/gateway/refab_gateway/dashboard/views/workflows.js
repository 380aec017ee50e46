import { tip } from "../charts.js";
import { h, svg, update } from "../dom.js";
import { counted, moment, number, shortened, STATES } from "../format.js";
import { badge, card, legend, link, note, table } from "../widgets.js";
import { buttons } from "./job.js";

const MOST_NODES = 500;
const [WIDTH, HEIGHT, ACROSS, DOWN] = [150, 42, 200, 54];

export function workflows(scope, { after }) {
  const list = h("div", { class: "card" });
  scope.repeat(async () => {
    const page = await scope.get("workflows", { after });
    const columns = {
      "Id|id": (one) => link(`workflows/${one.id}`, {}, one.id),
      "Name|name": (one) => one.name,
      State: (one) => badge(one.state),
      User: (one) => one.owner,
      "Submitted|time": (one) => moment(one.submitted_at),
      "Nodes|wide": (one) => counted(one.counts),
    };
    update(list,
      table(page.workflows, (one) => one.id, columns, "No workflow has been submitted."),
      page.next && h("nav", { class: "pager", "aria-label": "Paging" }, link("workflows", { after: page.next }, "Next")));
  }, 2000);
  return [h("h1", {}, "Workflows"), list];
}

export function workflow(scope, query, id) {
  const [name, picture] = [h("div", { class: "row" }), h("div", { class: "scroll" })];
  const problem = h("p", { class: "problem", role: "alert" });
  scope.repeat(async () => {
    const { workflow: whole, nodes, next } = await scope.get(`workflows/${id}/graph`, { limit: MOST_NODES });
    update(name, h("span", { class: "subject" }, whole.name), badge(whole.state), h("span", { class: "gap" }), buttons(scope, whole, problem));
    update(picture,
      note(counted(whole.counts), next && `. Only the first ${number(nodes.length)} nodes are drawn; see `, next && link(`jobs/${id}`, {}, "all its jobs")),
      graph(nodes));
  });
  return [h("div", { class: "row title" }, h("h1", {}, `Workflow ${id}`), name), problem, card("Graph", picture, legend(...STATES))];
}

/** Each node stands to the right of its parents, and about level with them. One that holds others leads to those. */
function layOut(given) {
  const nodes = new Map();
  for (const node of given) {
    if (!nodes.has(node.id)) nodes.set(node.id, { ...node, above: new Set() });
    for (const parent of node.parents) nodes.get(node.id).above.add(parent);
  }
  for (const node of nodes.values()) {
    if (node.within && !node.above.size) node.above.add(node.within);
    node.above = [...node.above].filter((id) => nodes.has(id)).map((id) => nodes.get(id));
  }
  const inside = Map.groupBy(nodes.values(), (node) => node.within);
  const lastOf = (node) => Math.max(columnOf(node), ...(inside.get(node.id) ?? []).map(lastOf));
  function columnOf(node) {
    if (node.column === undefined) {
      node.column = 0;
      node.column = Math.max(0, ...node.above.map((parent) => 1 + (parent.id === node.within ? columnOf(parent) : lastOf(parent))));
    }
    return node.column;
  }
  const columns = [...Map.groupBy(nodes.values(), columnOf)].sort(([one], [other]) => one - other);
  const tallest = Math.max(1, ...columns.map(([, column]) => column.length));
  const level = (node) => node.above.reduce((sum, parent) => sum + parent.y, 0) / (node.above.length || 1);
  for (const [at, column] of columns) {
    const top = tallest > 12 ? 0 : (tallest - column.length) / 2;
    column.sort((one, other) => level(one) - level(other));
    column.forEach((node, row) => Object.assign(node, { x: 2 + at * ACROSS, y: 2 + (top + row) * DOWN }));
  }
  return { nodes: columns.flatMap(([, column]) => column), width: (columns.at(-1)?.[0] ?? 0) * ACROSS + WIDTH + 4, height: tallest * DOWN };
}

function graph(given) {
  const { nodes, width, height } = layOut(given);
  const bend = (ACROSS - WIDTH) / 2;
  const edge = (from, to) => {
    const [x1, y1, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.y + HEIGHT / 2];
    const d = `M${x1},${y1}H${to.x - 2 * bend}c${bend},0 ${bend},${y2 - y1} ${2 * bend},${y2 - y1}m-5,-3l5,3l-5,3`;
    return svg("path", { class: from.id === to.within ? "edge holds" : "edge", d });
  };
  const box = ({ id, name, state, reason, x, y }) =>
    svg("a", { class: `node ${state}`, href: `#/jobs/${id}`, "data-key": id, "aria-label": `${name}: ${state}` },
      tip(`${name}: ${reason?.message ?? state}`),
      svg("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 7 }),
      svg("text", { class: "label", x: x + 10, y: y + 18 }, shortened(name, 19)),
      svg("text", { x: x + 10, y: y + 33 }, state));
  return svg("svg", { class: "graph", width, height }, svg("g", {}, nodes.map((node) => node.above.map((parent) => edge(parent, node)))), nodes.map(box));
}
