// The page of nodes, on which an operator can cordon, drain and uncordon them.

import { actionButton } from "../actions.js";
import { isOperator } from "../api.js";
import { h, update } from "../dom.js";
import { countsText, dateAndTime, duration, number, plural, seconds, size } from "../format.js";
import { dialogButton, field, openDialog } from "../forms/dialog.js";
import { parseDuration } from "../forms/values.js";
import { matchesSearch } from "../lists.js";
import { badge, filters, input, meter, note, pageOf, stateChoice, table } from "../widgets.js";

const STATES = ["ready", "cordoned", "draining", "drained", "unreachable", "leaving", "stopped"];

const hasTaint = (node, key) => node.taints.some((taint) => taint.key === key && taint.effect !== "prefer-no-schedule");

/** An unreachable node keeps its allocations until it returns, so its figures do not say what runs there. */
const isReachable = ({ state }) => state === "ready" || state === "leaving";

function stateOf(node) {
  if (node.state !== "ready") return node.state;
  if (hasTaint(node, "draining")) return node.cpus.used || node.memory_bytes.used ? "draining" : "drained";
  return hasTaint(node, "cordoned") ? "cordoned" : "ready";
}

export const nameAndStateColumns = { "Node|name": (node) => node.name, State: (node) => badge(stateOf(node)) };

export const resourceColumns = (withGpus) => ({
  CPUs: (node) => isReachable(node) && meter(node.cpus, number),
  Memory: (node) => isReachable(node) && meter(node.memory_bytes, size),
  ...(withGpus && { GPUs: (node) => isReachable(node) && node.gpus.total > 0 && meter(node.gpus, number) }),
  "FPGAs|number": (node) => node.devices,
});

export function nodes(scope, query) {
  const summary = note();
  const list = h("div", { class: "card node-list" }, note("Reading the nodes…"));
  let all, wanted;

  function draw() {
    if (!all) return;
    const { page, ...chosen } = wanted;
    const hasText = (node) => matchesSearch([node.name, ...labelsOf(node)], chosen.text);
    const matches = all.filter((node) => hasText(node) && (!chosen.state || stateOf(node) === chosen.state));
    const { rows, pager } = pageOf(matches, page, "nodes", chosen);
    const columns = {
      ...nameAndStateColumns,
      ...(isOperator() && { "Actions|actions": (node) => buttons(scope, node) }),
      ...resourceColumns(all.some((node) => node.gpus.total)),
      "Taints and labels|wide": (node) => [node.taints.map(taintLine), labelList(labelsOf(node))],
    };
    const counts = Object.fromEntries(
      STATES.map((state) => [state, all.filter((one) => stateOf(one) === state).length]),
    );
    update(summary, all.length > 0 && `${plural(all.length, "node")}: ${countsText(counts)}.`);
    update(
      list,
      table(rows, (node) => node.name, columns, all.length ? "No nodes match." : "No worker has joined yet."),
      pager,
    );
  }

  const controls = [input("Search", "text", { placeholder: "A name or a label" }), stateChoice(STATES)];
  const form = filters(query, controls, (values) => {
    wanted = values;
    draw();
  });
  scope.repeat(async () => {
    const [found] = await Promise.all([scope.get("nodes"), scope.identified()]);
    const { compare } = new Intl.Collator("en", { numeric: true });
    all = found.nodes.sort((a, b) => compare(a.name, b.name));
    draw();
  }, 2000);
  return [h("h1", {}, "Nodes"), summary, form, list];
}

const labelsOf = (node) => Object.entries(node.labels).map(([key, value]) => (value ? `${key}=${value}` : key));

const labelList = (labels) =>
  labels.length > 0 &&
  h("details", { class: "note" }, h("summary", {}, plural(labels.length, "label")), labels.join(" "));

function taintLine({ key, value, effect, after, since }) {
  const delay = since ? `from ${dateAndTime((seconds(since) + after) * 1000)}` : `after ${duration(after)}`;
  return h("div", {}, `${key}${value && `=${value}`}:${effect}`, after > 0 && ` (evicts ${delay})`);
}

function buttons(scope, node) {
  const { name } = node;
  const change = (body) => scope.post(`nodes/${encodeURIComponent(name)}`, body);
  const isDraining = hasTaint(node, "draining");
  const isClosed = isDraining || hasTaint(node, "cordoned");
  return h(
    "div",
    {},
    actionButton("Cordon", {
      applies: !isClosed,
      doing: `Cordoning ${name}`,
      done: `Cordoned ${name}. Its running jobs go on`,
      work: () => change({ taint: ["cordoned"] }),
    }),
    dialogButton("Drain…", { applies: !isDraining, open: () => askToDrain(scope, name, change) }),
    actionButton("Uncordon", {
      applies: isClosed,
      doing: `Uncordoning ${name}`,
      done: `Uncordoned ${name}`,
      work: () => change({ untaint: ["cordoned", "draining"] }),
    }),
  );
}

function askToDrain(scope, name, change) {
  openDialog(scope, {
    title: `Drain ${name}`,
    content: [
      note(
        "The node takes no new jobs, and those that run there are evicted. They run again elsewhere without using ",
        "up a retry, or are held if they were submitted with --no-rerun.",
      ),
      field("Evict running jobs after", "after", { value: "0s", required: true }),
    ],
    submitLabel: "Drain",
    actionOf(values) {
      const after = parseDuration(values.after);
      return {
        doing: `Draining ${name}`,
        done: `Started to drain ${name}`,
        work: () => change({ taint: [{ key: "draining", effect: "no-execute", after }] }),
      };
    },
  });
}
