// The page of devices: a card for each region, and a timeline of its loads and jobs.

import { timeFrame, tip } from "../charts.js";
import { h, svg, update } from "../dom.js";
import { duration, now, number, seconds, shortened } from "../format.js";
import { badge, card, filters, input, legend, note, period } from "../widgets.js";

const MOST_REGIONS = 60;
const MOST_BARS = 5000;
/** The height of one track. Jobs that run on a region at the same time are drawn on separate tracks. */
const TRACK = 13;

export function devices(scope, query) {
  const [cards, chart] = [h("div", { class: "regions" }), h("div")];
  const nextPart = scope.parts();
  const controls = [
    input("Search", "text", { placeholder: "A node, device or image" }),
    period([300, "5 minutes"], [60, "minute"], [3600, "hour"], [86400, "day"]),
  ];
  const form = filters(query, controls, ({ text, last }) => {
    const part = nextPart();
    const span = Number(last) || 300;
    let history = new History();
    part.follow(
      "events",
      () => ({ follow: true, type: History.TYPES, since: Math.floor(now() - span - History.LOOK_BACK_SECONDS) }),
      {
        begin: () => (history = new History()),
        take(events, isQuiet) {
          for (const event of events) history.add(event);
          if (isQuiet) history.knownUntil = Infinity;
        },
      },
    );
    part.repeat(async () => {
      const all = (await part.get("devices")).devices.flatMap((device) =>
        device.regions.map((region) => ({ ...region, device, id: `${device.node}/${device.name}/${region.index}` })),
      );
      const found = all.filter((region) =>
        `${region.id} ${region.image ?? ""}`.toLowerCase().includes(text.toLowerCase()),
      );
      const shown = found.slice(0, MOST_REGIONS);
      update(
        cards,
        shown.map(regionCard),
        found.length > shown.length && note(`${shown.length} of ${number(found.length)} regions. Search for others.`),
        !found.length && note(all.length ? "No regions match." : "No node has a device."),
      );
      update(chart, timeline(chart, shown, history, span));
    });
  });
  return [
    h("h1", {}, "Devices"),
    form,
    cards,
    card("Timeline", chart, legend("load", "running", "succeeded", "failed")),
  ];
}

function regionCard({ id, device, state, image, pinned, functions, reason }) {
  const instances = ({ used, total }) =>
    total > 12
      ? h("progress", { value: used, max: total })
      : Array.from({ length: total }, (_, at) => h("i", { class: at < used ? "on" : "" }));
  return h(
    "section",
    { class: "card region", "data-key": id, "aria-label": id },
    h("div", { class: "head" }, h("h2", {}, id), badge(state)),
    h(
      "p",
      { class: image ? "image" : "note" },
      image ?? "No image",
      h("small", {}, device.type, device.fixed ? ", fixed" : pinned && ", pinned"),
    ),
    Object.entries(functions).map(([name, use]) =>
      h(
        "div",
        { class: "function" },
        h("span", {}, name),
        h("span", { class: "instances" }, instances(use)),
        `${use.used}/${use.total}`,
      ),
    ),
    reason && note(reason),
  );
}

/** The image loads and the jobs of each region, as bars for the timeline. It is built up from events. */
class History {
  static TYPES = [
    "reprogram-requested",
    "region-read-back",
    "jobs-assigned",
    "job-started",
    "job-exited",
    "allocation-released",
  ];
  /** Seconds before the timeline's start from which events are read, for the jobs that began earlier. */
  static LOOK_BACK_SECONDS = 600;

  bars = [];
  /** The time of the last event read. A bar without an end is drawn only this far, since its end may be unread. */
  knownUntil = 0;
  #loads = new Map();
  #allocations = new Map();
  #tickets = new Map();

  add({ type, time, data }) {
    const at = seconds(data.at ?? time);
    this.knownUntil = Math.max(this.knownUntil, at);
    const region = data.region && `${data.region.node}/${data.region.device}/${data.region.index}`;
    const run = this.#tickets.get(data.ticket);
    if (type === "reprogram-requested" && !this.#loads.has(region)) {
      this.#loads.set(region, this.#begin({ regions: [region], kind: "load", label: data.image?.name ?? "reset" }, at));
    } else if (type === "region-read-back" && this.#loads.has(region)) {
      Object.assign(
        this.#loads.get(region),
        { end: at },
        data.error && { kind: "failed", label: `load failed: ${data.error}` },
      );
      this.#loads.delete(region);
    } else if (type === "jobs-assigned") {
      this.#assign(
        data.allocation,
        data.batches.flatMap((batch) => batch.runs),
      );
    } else if (type === "job-started" && run) {
      this.#begin(run, at);
    } else if (type === "job-exited" && run) {
      Object.assign(run, { end: at, kind: data.exit_code === 0 ? "succeeded" : "failed" });
    } else if (type === "allocation-released") {
      for (const ticket of this.#allocations.get(data.allocation) ?? []) {
        const left = this.#tickets.get(ticket);
        if (left && !left.end) Object.assign(left, { end: at, kind: "failed" });
        this.#tickets.delete(ticket);
      }
      this.#allocations.delete(data.allocation);
    }
  }

  #assign({ id, node, instances, whole }, runs) {
    const regions = [
      ...new Set([...instances, whole].filter(Boolean).map((held) => `${node}/${held.device}/${held.region}`)),
    ];
    if (!regions.length) return;
    if (!this.#allocations.has(id)) this.#allocations.set(id, []);
    for (const { ticket, job } of runs) {
      this.#allocations.get(id).push(ticket);
      this.#tickets.set(ticket, { regions, kind: "running", label: job, job });
    }
  }

  #begin(bar, start) {
    this.bars.push(Object.assign(bar, { start }));
    if (this.bars.length > MOST_BARS)
      this.bars = this.bars.filter((one, at) => at > MOST_BARS / 5 || !one.end || !one.job);
    return bar;
  }
}

function timeline(holder, regions, { bars, knownUntil }, span) {
  const end = now();
  const shown = bars.filter((bar) => (bar.end ?? end) > end - span).sort((one, other) => one.start - other.start);
  let height = 0;
  const rows = regions.map(({ id }) => {
    const trackEnds = [];
    const placed = shown
      .filter((bar) => bar.regions.includes(id))
      .map((bar) => {
        const free = trackEnds.findIndex((trackEnd) => trackEnd <= bar.start);
        const track = free < 0 ? trackEnds.length : free;
        trackEnds[track] = bar.end ?? Infinity;
        return { ...bar, track };
      });
    const [top, tracks] = [height + 6, Math.max(trackEnds.length, 2)];
    height += tracks * TRACK + 12;
    return { id, top, tracks, placed };
  });
  const { x, draw, right } = timeFrame(holder, { start: end - span, end, height, left: 130 });

  function drawBar({ kind, label, job, start, end: ended = Math.min(end, knownUntil), track }, { top, tracks }) {
    const [left, width] = [x(start), Math.max(x(ended) - x(start) - 1, 1)];
    const box = job ? { y: top + track * TRACK, height: TRACK - 2 } : { y: top, height: tracks * TRACK - 2 };
    return svg(
      job ? "a" : "g",
      { href: job && `#/jobs/${encodeURIComponent(job)}`, tabindex: job && -1, "data-key": `${label} ${start}` },
      tip(`${job ? "job" : "load of"} ${label}, ${duration(ended - start)}`),
      svg("rect", { class: kind, x: left, width, rx: 2, ...box }),
      width > label.length * 6 + 8 &&
        svg("text", { class: "inside", x: left + 4, y: box.y + box.height / 2 + 3.3 }, label),
    );
  }
  return draw(
    "Loads and runs of each region",
    rows.map((row) =>
      svg(
        "g",
        { "data-key": row.id },
        svg(
          "text",
          { class: "label", x: 0, y: row.top + (row.tracks * TRACK) / 2 + 3 },
          shortened(row.id, 18),
          tip(row.id),
        ),
        svg("line", {
          class: "grid",
          x1: 0,
          x2: right,
          y1: row.top + row.tracks * TRACK + 5,
          y2: row.top + row.tracks * TRACK + 5,
        }),
        row.placed.map((bar) => drawBar(bar, row)),
      ),
    ),
  );
}
