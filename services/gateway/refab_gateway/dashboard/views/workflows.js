// The list of workflows, and the page of one workflow with its graph.

import { tip } from "../charts.js";
import { h, svg, update } from "../dom.js";
import { counted, moment, number, shortened, STATES } from "../format.js";
import { ACROSS, HEIGHT, layOut, WIDTH } from "../layout.js";
import { badge, card, legend, link, note, table } from "../widgets.js";
import { buttons } from "./job.js";

const MOST_NODES = 500;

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
    update(
      list,
      table(page.workflows, (one) => one.id, columns, "No workflow has been submitted."),
      page.next &&
        h("nav", { class: "pager", "aria-label": "Paging" }, link("workflows", { after: page.next }, "Next")),
    );
  }, 2000);
  return [h("h1", {}, "Workflows"), list];
}

export function workflow(scope, query, id) {
  const [name, picture] = [h("div", { class: "row" }), h("div", { class: "scroll" })];
  const problem = h("p", { class: "problem", role: "alert" });
  scope.repeat(async () => {
    const { workflow: whole, nodes, next } = await scope.get(`workflows/${id}/graph`, { limit: MOST_NODES });
    update(
      name,
      h("span", { class: "subject" }, whole.name),
      badge(whole.state),
      h("span", { class: "gap" }),
      buttons(scope, whole, problem),
    );
    update(
      picture,
      note(
        counted(whole.counts),
        next && `. Only the first ${number(nodes.length)} nodes are drawn; see `,
        next && link(`jobs/${id}`, {}, "all its jobs"),
      ),
      graph(nodes),
    );
  });
  return [
    h("div", { class: "row title" }, h("h1", {}, `Workflow ${id}`), name),
    problem,
    card("Graph", picture, legend(...STATES)),
  ];
}

function graph(nodes) {
  const { places, width, height } = layOut(nodes);
  const bend = (ACROSS - WIDTH) / 2;
  function edge(from, to) {
    const drop = to.y - from.y;
    const ending = to.node ? "m-5,-3l5,3l-5,3" : `h${WIDTH}`;
    const d = `M${from.x + WIDTH},${from.y}c${bend},0 ${bend},${drop} ${2 * bend},${drop}${ending}`;
    return svg("path", { class: from.node && from.node.id === to.node?.within ? "edge holds" : "edge", d });
  }
  const box = ({ node: { id, name, state, reason, jobs }, x, y }) =>
    svg(
      "a",
      {
        class: `node ${state}`,
        href: `#/jobs/${jobs.length === 1 ? jobs[0] : id}`,
        "data-key": id,
        "aria-label": `${name}: ${state}`,
      },
      tip(`${name}: ${reason?.message ?? state}`),
      svg("rect", { x, y: y - HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: 7 }),
      svg("text", { class: "label", x: x + 10, y: y - 3 }, shortened(name, 19)),
      svg("text", { x: x + 10, y: y + 12 }, state),
    );
  const edges = places.flatMap((place) => place.above.map((parent) => edge(parent, place)));
  return svg(
    "svg",
    { class: "graph", width, height },
    svg("g", {}, edges),
    places.filter((place) => place.node).map(box),
  );
}
