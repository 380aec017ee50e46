// Draws the timeline, which has a row for each region with a bar for each of its loads and jobs.

import { timeFrame, tip } from "../../charts.js";
import { svg } from "../../dom.js";
import { clock, dateAndTime, duration, now } from "../../format.js";
import { shortener } from "../../labels.js";
import { withLanes } from "../../lists.js";
import { note } from "../../widgets.js";
import { RegionHistory } from "./region_history.js";

/** Jobs that run on a region at the same time are drawn in separate lanes of its row. */
const LANE_HEIGHT = 13;
/** The characters that fit into the left margin. */
const LABEL_LENGTH = 16;

/** Draws the last `span` seconds. A bar without an end stops at `knownUntil`, since its last event may be unread. */
export function timeline(holder, regions, { bars, completeFrom }, knownUntil, span) {
  const end = now();
  const start = end - span;
  const barsSince = (time) => bars.filter((bar) => (bar.end ?? end) > time);
  const rows = rowsOf(regions, barsSince(start));
  const { x, draw, right } = timeFrame(holder, { start, end, height: rows.at(-1)?.bottom ?? 0, left: 130 });
  const rowLabel = rowLabeller(regions.map(({ id }) => id));
  const drawRow = (row) =>
    svg(
      "g",
      { "data-key": row.id },
      rowLabel(row.id, row.top + row.height / 2),
      svg("line", { class: "grid", x1: 0, x2: right, y1: row.bottom - 1, y2: row.bottom - 1 }),
      row.bars.map((bar) => drawBar({ ...bar, end: bar.end ?? Math.min(end, knownUntil) }, row, x)),
    );
  const isInUse = ({ state, functions }) => state === "held" || Object.values(functions).some((use) => use.used);
  // A region is also in use for a moment between two short jobs.
  const withRecentBars = new Set(barsSince(end - 5).flatMap((bar) => bar.regions));
  const readFrom = start - RegionHistory.LOOK_BACK_SECONDS;
  return [
    draw("Loads and runs of each region", rows.map(drawRow)),
    completeFrom > start && note(`Some bars before ${clock(completeFrom)} are left out.`),
    regions.some((region) => isInUse(region) && !withRecentBars.has(region.id)) &&
      note(`Jobs that began before ${dateAndTime(readFrom * 1000)} are not drawn. A longer period shows them.`),
  ];
}

/** Gives each region its bars, the `top` and the `height` of their lanes, and the `bottom` of its whole row. */
function rowsOf(regions, allBars) {
  const sorted = allBars.toSorted((one, other) => one.start - other.start);
  let bottom = 0;
  return regions.map(({ id }) => {
    const bars = withLanes(sorted.filter((bar) => bar.regions.includes(id)));
    const height = Math.max(2, ...bars.map(({ lane }) => lane + 1)) * LANE_HEIGHT;
    const top = bottom + 6;
    bottom = top + height + 6;
    return { id, bars, top, height, bottom };
  });
}

/** A job's bar fills one lane and links to the job. A load's bar fills the whole row. */
function drawBar({ kind, label, detail, job, start, end, lane }, row, x) {
  const left = x(start);
  const width = Math.max(x(end) - left - 1, 1);
  const y = job ? row.top + lane * LANE_HEIGHT : row.top;
  const height = (job ? LANE_HEIGHT : row.height) - 2;
  const labelFits = width > label.length * 6 + 8;
  return svg(
    job ? "a" : "g",
    { href: job && `#/jobs/${encodeURIComponent(job)}`, tabindex: job && -1, "data-key": `${label} ${start}` },
    tip(`${job ? "job" : "load of"} ${label}, ${duration(end - start)}: ${detail ?? kind}`),
    svg("rect", { class: kind, x: left, y, width, height, rx: 2 }),
    labelFits && svg("text", { class: "inside", x: left + 4, y: y + height / 2 + 3.3 }, label),
  );
}

/**
 * Gives a function that draws the label of a region, such as `n1/fpga0/0`, with its middle at the height `y`.
 * The node and the device each have a line, so that a long name of a node cannot hide the device.
 */
function rowLabeller(ids) {
  const nodeOf = (id) => id.slice(0, id.indexOf("/"));
  const regionOf = (id) => id.slice(id.indexOf("/") + 1);
  const shortNode = shortener(ids.map(nodeOf), LABEL_LENGTH);
  const shortRegion = shortener(ids.map(regionOf), LABEL_LENGTH);
  return (id, y) =>
    svg(
      "text",
      { class: "label row-label" },
      svg("tspan", { x: 0, y: y - 3 }, shortNode(nodeOf(id))),
      svg("tspan", { x: 0, y: y + 11 }, shortRegion(regionOf(id))),
      tip(id),
    );
}
