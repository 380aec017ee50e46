// The cards with a workflow's graph and with the list of its nodes, and the search that applies to both.

import { h, update } from "../dom.js";
import { number, plural, STATES } from "../format.js";
import { matchesSearch } from "../lists.js";
import { badge, button, card, choice, filters, input, legend, link, note, stateChoice, table } from "../widgets.js";
import { verticesOf } from "./edges.js";
import { boxesOf, isFailure } from "./folding.js";
import { jobPathOf } from "./shapes.js";
import { Viewport } from "./viewport.js";

const NODES_PER_PAGE = 20;

/** The cards of a workflow's graph and of its list of nodes. It owns the search, and what the user has selected. */
export class Explorer {
  #viewport = new Viewport((box) => this.#open(box));
  #list = h("div", { class: "nodes" });
  #count = h("span", { class: "note", role: "status" });
  #vertices = null;
  #search;
  /** The id of the node that the user has asked to see. */
  #selected = null;
  /** The fold that the user has clicked: its title, and the ids of its nodes. */
  #opened = null;
  #firstRow = 0;

  constructor(query) {
    const controls = [
      input("Search", "text", { placeholder: "A part of a name, or an id" }),
      stateChoice(STATES),
      choice("Similar nodes", "similar", [
        ["", "folded"],
        ["apart", "apart"],
      ]),
    ];
    const form = filters(query, controls, (search) => {
      this.#search = search;
      this.#selected = null;
      this.#opened = null;
      this.#firstRow = 0;
      this.#viewport.followFocus();
      this.#draw();
    });
    const zoom = h("div", { class: "zoom" }, this.#viewport.buttons);
    const tools = h("div", { class: "row graph-tools" }, form, this.#count, zoom);
    this.cards = [card("Graph", [tools, this.#viewport.elements], legend(...STATES)), card("Nodes", this.#list)];
  }

  show(nodes) {
    this.#vertices = verticesOf(nodes);
    this.#draw();
  }

  /** A button that takes the node out of its fold, and brings it into view. */
  showButton(node) {
    const select = () => {
      this.#selected = node.id;
      this.#viewport.followFocus();
      this.#draw();
      this.cards[0].scrollIntoView({ block: "nearest" });
    };
    return button("Show", select, `Show ${node.name} in the graph`);
  }

  #open({ title, nodes }) {
    this.#opened = { title, ids: new Set(nodes.map((node) => node.id)) };
    this.#turnTo(0);
    this.cards[1].scrollIntoView({ block: "nearest" });
  }

  #turnTo(row) {
    this.#firstRow = row;
    this.#drawList();
  }

  #matching() {
    const { text, state } = this.#search;
    const hasText = (node) => node.id === text || matchesSearch([node.name], text);
    return this.#vertices.map(({ node }) => node).filter((node) => (!state || node.state === state) && hasText(node));
  }

  #draw() {
    if (!this.#vertices) return update(this.#list, note("Loading the nodes…"));
    const { text, state, similar } = this.#search;
    const matching = this.#matching();
    const found = new Set(text || state ? matching : []);
    const exact = matching.find((node) => [node.name, node.id].includes(text));
    const selected =
      this.#vertices.find(({ node }) => node.id === this.#selected)?.node ?? exact ?? (text ? matching[0] : undefined);
    const running = matching.find((node) => node.state === "running");
    this.#viewport.show(boxesOf(this.#vertices, { fold: similar !== "apart", selected: selected?.id }), {
      focus: selected ?? matching.find(isFailure) ?? running ?? matching[0],
      isMarked: (box) => box.nodes.some((node) => node === selected || found.has(node)),
    });
    update(this.#count, text || state ? `${plural(found.size, "node")} found` : null);
    this.#drawList();
  }

  #drawList() {
    const opened = this.#opened;
    const nodes = this.#matching().filter((node) => !opened || opened.ids.has(node.id));
    const first = this.#firstRow < nodes.length ? this.#firstRow : 0;
    const end = Math.min(first + NODES_PER_PAGE, nodes.length);
    const columns = {
      "Name|node-name": (node) => link(jobPathOf(node), {}, node.name),
      State: (node) => badge(node.state),
      Graph: (node) => this.showButton(node),
      "Detail|wide": (node) => node.reason?.message,
    };
    const close = () => {
      this.#opened = null;
      this.#turnTo(0);
    };
    update(
      this.#list,
      opened && h("p", { class: "row note" }, `The nodes of ${opened.title}`, button("List all nodes", close)),
      table(nodes.slice(first, end), (node) => node.id, columns, "No nodes match."),
      nodes.length > NODES_PER_PAGE &&
        h(
          "div",
          { class: "pager row", "data-key": "pager" },
          `${number(first + 1)} to ${number(end)} of ${number(nodes.length)}`,
          button("Previous", () => this.#turnTo(Math.max(first - NODES_PER_PAGE, 0))),
          button("Next", () => this.#turnTo(end < nodes.length ? end : first)),
        ),
    );
  }
}
