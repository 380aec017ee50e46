// Works out from events when each region loaded images and ran jobs, and how each of those ended.

import { seconds } from "../../format.js";

const MOST_BARS = 5000;
/** The kind of bar for each outcome of an attempt that is not a failure of the job. */
const KINDS = {
  stopped: "cancelled",
  lost: "lost",
  evicted: "interrupted",
  interrupted: "interrupted",
  checkpointed: "interrupted",
};

const LOADING = { kind: "load", detail: "under way", end: undefined };

const regionId = ({ node, device, index }) => `${node}/${device}/${index}`;

/**
 * The bars of the timeline. A bar has its `node` and `regions`, a `start`, an `end` unless it goes on, a `kind` that
 * chooses its colour, a `label`, and perhaps a `detail` about its end. The bar of an attempt also has its `job`.
 */
export class RegionHistory {
  static #HANDLERS = {
    "reprogram-requested": (history, data, at) => history.#loadRequested(data, at),
    "region-read-back": (history, data, at) => history.#readBack(data, at),
    "region-unlock-requested": (history, data, at) => history.#unlocked(regionId(data.region), at),
    "jobs-assigned": (history, data) => history.#assigned(data),
    "job-started": (history, data, at) => history.#started(data, at),
    "job-exited": (history, data, at) => history.#exited(data, at),
    "job-finished": (history, data, at) => history.#decided(data, at, data.state),
    "job-requeued": (history, data, at) => history.#decided(data, at),
    "job-held": (history, data, at) => history.#decided(data, at),
    "allocation-released": (history, data, at) => history.#released(data.allocation, at),
    "node-changed": (history, { node }, at) => history.#nodeChanged(node.name, node.state, at),
    "node-removed": (history, { node }, at) => history.#nodeChanged(node, "removed", at),
  };
  static TYPES = Object.keys(RegionHistory.#HANDLERS);
  /** Seconds before the timeline's start from which events are read, for the jobs that began earlier. */
  static LOOK_BACK_SECONDS = 600;

  bars = [];
  /** Some bars that ended before this time were dropped, to bound the page's memory. */
  completeFrom = 0;
  /** The bars of the loads that are under way, or wait for their node to return, by region. */
  #loads = new Map();
  /** The tickets of each allocation. A ticket is the number of one assignment of a job to a worker. */
  #allocations = new Map();
  /** The bars of the attempts that may yet start or end, by ticket. */
  #attempts = new Map();
  /** The bars of the started attempts on whose end the scheduler has not decided yet, by job. */
  #undecided = new Map();

  add({ type, time, data }) {
    RegionHistory.#HANDLERS[type](this, data, seconds(data.at ?? time));
  }

  #loadRequested({ region, image }, at) {
    const id = regionId(region);
    if (this.#loads.has(id) && !this.#loads.get(id).end) return;
    const bar = { node: region.node, regions: [id], label: image?.name ?? "reset", ...LOADING };
    this.#loads.set(id, this.#begin(bar, at));
  }

  #readBack({ region, image, requested, seconds: took, error }, at) {
    if (!requested) return;
    this.#loadRequested({ region, image }, at - took); // The request may be older than the events that were read.
    const bar = this.#loads.get(regionId(region));
    Object.assign(bar, { end: at, detail: "done" }, error && { kind: "failed", detail: `failed: ${error}` });
    this.#loads.delete(regionId(region));
  }

  #unlocked(region, at) {
    const bar = this.#loads.get(region);
    if (bar && !bar.end) Object.assign(bar, { end: at, kind: "lost", detail: "it was given up" });
    this.#loads.delete(region);
  }

  #assigned({ allocation: { id, node, instances, whole }, batches }) {
    const held = [...instances, whole].filter(Boolean);
    const regions = [...new Set(held.map(({ device, region }) => regionId({ node, device, index: region })))];
    if (!regions.length) return;
    if (!this.#allocations.has(id)) this.#allocations.set(id, []);
    for (const { ticket, job } of batches.flatMap((batch) => batch.runs)) {
      this.#allocations.get(id).push(ticket);
      this.#attempts.set(ticket, { node, regions, kind: "running", label: job, job, ticket });
    }
  }

  #started({ ticket, job }, at) {
    const bar = this.#attempts.get(ticket);
    if (bar && !bar.start) this.#undecided.set(job, this.#begin(bar, at));
  }

  #exited({ ticket, outcome, exit_code: code }, at) {
    const bar = this.#attempts.get(ticket);
    if (!bar) return;
    const kind = KINDS[outcome] ?? (outcome === "exited" && code === 0 ? "succeeded" : "failed");
    Object.assign(bar, { end: at, kind, detail: outcome === "exited" ? `exited with ${code}` : outcome });
    this.#attempts.delete(ticket);
  }

  /** The scheduler has the last word, and ignores a later exit. `state` is given if the job has ended for good. */
  #decided({ job, reason }, at, state) {
    const bar = this.#undecided.get(job);
    if (!bar) return;
    const hasExited = !this.#attempts.delete(bar.ticket);
    if (state) bar.kind = state;
    else if (!hasExited) bar.kind = "lost";
    else if (bar.kind === "cancelled" || bar.kind === "succeeded") bar.kind = "interrupted";
    bar.end ??= at;
    bar.detail = reason?.message;
    this.#undecided.delete(job);
  }

  #released(allocation, at) {
    for (const ticket of this.#allocations.get(allocation) ?? []) {
      const bar = this.#attempts.get(ticket);
      if (bar) Object.assign(bar, { end: bar.end ?? at, kind: "lost" });
      this.#attempts.delete(ticket);
    }
    this.#allocations.delete(allocation);
  }

  /** A worker that returns goes on with its loads, and with the jobs that have tolerated its absence. */
  #nodeChanged(node, state, at) {
    const isGone = state !== "ready" && state !== "leaving";
    const detail = `its node is ${state}`;
    for (const [region, bar] of this.#loads) {
      if (bar.node !== node) continue;
      if (isGone) Object.assign(bar, { end: bar.end ?? at, kind: "lost", detail });
      else if (bar.end) this.#loads.set(region, this.#begin({ ...bar, ...LOADING }, at));
    }
    for (const bar of this.#undecided.values()) {
      if (bar.node !== node || !this.#attempts.has(bar.ticket)) continue;
      if (isGone) Object.assign(bar, { end: bar.end ?? at, kind: "lost", detail });
      else Object.assign(bar, { end: undefined, kind: "running", detail: undefined });
    }
  }

  #begin(bar, start) {
    this.bars.push(Object.assign(bar, { start }));
    if (this.bars.length > MOST_BARS) {
      const dropped = new Set(this.bars.slice(0, MOST_BARS / 5).filter((one) => one.end));
      this.completeFrom = Math.max(this.completeFrom, ...[...dropped].map((one) => one.end));
      this.bars = this.bars.filter((one) => !dropped.has(one));
    }
    return bar;
  }
}
