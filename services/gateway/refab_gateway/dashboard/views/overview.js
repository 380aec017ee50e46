// The first page: counts of jobs, throughput, resources, blocked queues, pools and nodes.

import { tip, valueFrame } from "../charts.js";
import { h, svg, update } from "../dom.js";
import { clock, countsText, duration, now, number, plural, seconds, size, STATES } from "../format.js";
import { sum } from "../lists.js";
import { badge, card, jobLink, legend, link, meter, note, table } from "../widgets.js";
import { nameAndStateColumns, resourceColumns } from "./nodes.js";

export function overview(scope) {
  const tiles = h("div", { class: "tiles" });
  const chart = h("div");
  const rate = h("div", { class: "note" });
  const use = h("div");
  const queues = h("div");
  const nodes = h("div");
  const workers = h("div", { class: "note" });
  const pools = h("div", { hidden: true });
  scope.repeat(async () => {
    const cluster = await scope.get("overview");
    update(
      tiles,
      STATES.map((state) => tile(state, cluster.jobs[state])),
    );
    update(rate, `${plural(cluster.throughput.per_minute, "job")} in the last minute`);
    update(chart, throughput(chart, cluster.throughput));
    update(use, resources(cluster));
    update(queues, blocked(cluster));
    update(workers, countsText(cluster.workers));
    update(nodes, nodeTable(cluster));
    pools.hidden = !cluster.pools?.length;
    update(pools, !pools.hidden && card("Pools", poolTable(cluster.pools)));
  });
  return [
    h("h1", { class: "unseen" }, "Overview"),
    tiles,
    h(
      "div",
      { class: "columns" },
      card("Throughput", chart, h("div", { class: "row" }, rate, legend("succeeded", "failed"))),
      card("In use", use),
    ),
    card("What blocks the queue", queues),
    pools,
    card("Workers", nodes, workers),
  ];
}

const tile = (state, count) =>
  h(
    "a",
    { class: `card tile ${state}`, href: `#/jobs?state=${state}` },
    h("span", {}, state),
    h("strong", {}, number(count)),
  );

function throughput(holder, { start: began, seconds: length, succeeded, failed }) {
  const start = seconds(began);
  const most = Math.max(1, ...succeeded.map((count, at) => (count + failed[at]) / length));
  const format = (value) => `${number(value)}/s`;
  const { x, y, draw } = valueFrame(holder, { start, end: start + length * succeeded.length, most, format });
  const bars = succeeded.map((count, index) => {
    const at = start + index * length;
    const bar = (kind, low, high) =>
      svg("rect", {
        class: kind,
        x: x(at),
        width: (x(at + length) - x(at)) * 0.78,
        y: y(high / length),
        height: y(low / length) - y(high / length),
        rx: 1.5,
      });
    return svg(
      "g",
      {},
      tip(`${clock(at)}: ${count} succeeded, ${failed[index]} failed`),
      bar("succeeded", 0, count),
      bar("failed", count, count + failed[index]),
    );
  });
  return draw("Jobs that ended each second", bars);
}

function resources(cluster) {
  const kinds = [
    ["CPUs", cluster.cpus, number],
    ["Memory", cluster.memory_bytes, size],
    ["GPUs", cluster.gpus, number],
    ["FPGA functions", cluster.instances, number],
  ];
  return kinds.map(
    ([name, use, format]) =>
      (use.total > 0 || name === "CPUs") && h("div", { class: "gauge" }, h("span", {}, name), meter(use, format)),
  );
}

function blocked({ blocked: queues, blocked_jobs: all }) {
  const rest = sum(Object.values(all)) - sum(queues.map((queue) => queue.jobs));
  const columns = {
    "Jobs|number": (queue) => number(queue.jobs),
    "First|id": (queue) => jobLink(queue.job),
    "Name|name": (queue) => queue.name,
    "Waited|number": (queue) => duration(now() - seconds(queue.since)),
    "Why|wide": (queue) => queue.reason.message,
  };
  return [
    table(queues, (queue) => queue.job.split(".")[0], columns, "Nothing. No job waits for a place."),
    rest > 0 && note(`And ${plural(rest, "job")} in shorter queues.`),
  ];
}

function poolTable(pools) {
  const columns = {
    "Pool|name": (pool) => pool.name,
    Provider: (pool) => pool.spec.provider,
    State: (pool) => badge(pool.state),
    "Workers asked for|number": ({ workers, spec }) =>
      `${number(workers.asked)} of ${number(spec.workers ?? spec.max_workers)}`,
    "Queued|number": (pool) => number(pool.workers.queued),
    "Active|number": (pool) => number(pool.workers.active),
    "Unknown|number": (pool) => number(pool.workers.unknown),
    "Jobs running|number": (pool) => number(pool.jobs.running),
    "Succeeded|number": (pool) => number(pool.jobs.succeeded),
    "Failed|number": (pool) => number(pool.jobs.failed),
  };
  const reasons = pools.map((pool) => pool.reason && note(`${pool.name}: ${pool.reason.message}`));
  return [table(pools, (pool) => pool.name, columns), reasons];
}

function nodeTable({ nodes, workers, gpus }) {
  const all = sum(Object.values(workers));
  const columns = {
    ...nameAndStateColumns,
    ...resourceColumns(gpus.total > 0),
    Taints: (node) => node.taints.map((taint) => taint.key).join(", "),
  };
  return [
    table(nodes, (node) => node.name, columns, "No worker has joined yet."),
    all > nodes.length &&
      note(`${nodes.length} of ${number(all)}: those in trouble, and the busiest. `, link("nodes", {}, "List all")),
  ];
}
