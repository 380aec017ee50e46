// The cards that chart the GPU memory and the GPU utilisation of a job's last attempt.

import { valueFrame } from "../../charts.js";
import { h, svg, update } from "../../dom.js";
import { percent, seconds, size } from "../../format.js";
import { card, legend, note } from "../../widgets.js";

/** A point's busy time can be off by one reading of the GPU, which is 4 seconds. Over this long that matters little. */
const AVERAGING_SECONDS = 40;

const isKnown = (value) => typeof value === "number";

/** Gives the cards, which are hidden unless the attempt has had a GPU, and the function that draws them. */
export function gpuCharts() {
  const memory = h("div");
  const memoryLegend = h("div");
  const utilisation = h("div");
  const cards = h(
    "div",
    { class: "columns even", hidden: true },
    card("GPU memory", memory, memoryLegend),
    card("GPU utilisation", utilisation),
  );

  function show(attempt, points) {
    const usage = attempt?.usage;
    cards.hidden = !usage?.gpu_method;
    if (cards.hidden) return;
    update(memoryLegend, isKnown(usage.gpu_share_bytes) && usage.gpu_method !== "emulated" && legend("used", "share"));
    if (usage.gpu_method === "emulated") {
      for (const holder of [memory, utilisation]) update(holder, note("Its GPU is emulated, so nothing is measured."));
      return;
    }
    const remark = usage.gpu_note && h("p", { class: "note sentence" }, `${usage.gpu_note}.`);
    update(memory, memoryChart(memory, attempt, points), remark);
    update(utilisation, utilisationChart(utilisation, attempt, points), remark);
  }
  return { cards, show };
}

/** Each point describes the time since the one before it. `valueOf` gives nothing for a time that was not measured. */
function intervalsOf(attempt, points, valueOf) {
  const origin = { at: attempt.started_at ?? points[0]?.at, gpu_seconds: 0 };
  return points
    .map((point, at) => {
      const before = points[at - 1] ?? origin;
      const [start, end] = [seconds(before.at), seconds(point.at)];
      return { start, end, value: end > start ? valueOf(point, before, end - start) : null };
    })
    .filter(({ value }) => isKnown(value));
}

/** Gives the frame and the area under the intervals. The area has a gap wherever the intervals have one. */
function plot(holder, intervals, axis) {
  const frame = valueFrame(holder, { start: intervals[0].start, end: intervals.at(-1).end, ...axis });
  const { x, y } = frame;
  const steps = intervals.map(({ start, end, value }, at) => {
    const opening = intervals[at - 1]?.end === start ? "" : `M${x(start)},${y(0)}`;
    const closing = intervals[at + 1]?.start === end ? "" : `V${y(0)}`;
    return `${opening}V${y(value)}H${x(end)}${closing}`;
  });
  return { ...frame, area: svg("path", { class: "used", d: steps.join("") }) };
}

function memoryChart(holder, attempt, points) {
  const { gpu_peak_memory_bytes, gpu_peak_is_lower_bound, gpu_share_bytes: share } = attempt.usage;
  const intervals = intervalsOf(attempt, points, (point) => point.gpu_memory_bytes);
  if (!isKnown(gpu_peak_memory_bytes)) return note("Its GPU memory is not known.");
  const peak = Math.max(gpu_peak_memory_bytes, ...intervals.map(({ value }) => value));
  const summary = [
    `Attempt ${attempt.number} had a peak of ${gpu_peak_is_lower_bound ? "at least " : ""}${size(peak)} on one GPU`,
    isKnown(share) ? `, and a share of ${size(share)}.` : ".",
    gpu_peak_is_lower_bound ? " That peak is a lower bound, because one between two samples is missed." : "",
  ].join("");
  if (!intervals.length) return note(summary, " There are no samples to chart.");
  const most = Math.max(peak, share ?? 0, 2 ** 20) * 1.05;
  const { area, draw, x, y, right } = plot(holder, intervals, { most, format: size, base: 2 });
  const line = isKnown(share) && svg("line", { class: "share", x1: x(0), x2: right, y1: y(share), y2: y(share) });
  return [draw(summary, area, line), note(summary)];
}

/** Keeps points that are far enough apart to average over. For a short attempt, that is a third of its length. */
function thinned(attempt, points) {
  if (!points.length) return points;
  const start = seconds(attempt.started_at ?? points[0].at);
  const distance = Math.min(AVERAGING_SECONDS, (seconds(points.at(-1).at) - start) / 3);
  const kept = [points.at(-1)];
  for (const point of points.toReversed()) {
    const at = seconds(point.at);
    if (seconds(kept[0].at) - at >= distance && at - start >= distance) kept.unshift(point);
  }
  return kept;
}

/** The busy time is an estimate, so a later one can be a little below an earlier one. */
function busyPart(point, before, length) {
  if (!isKnown(point.gpu_seconds) || !isKnown(before.gpu_seconds)) return null;
  return Math.max(0, point.gpu_seconds - before.gpu_seconds) / length;
}

function utilisationChart(holder, attempt, points) {
  const mean = attempt.usage.gpu_utilization;
  if (!isKnown(mean)) return note("Its GPU utilisation is not known.");
  const intervals = intervalsOf(attempt, thinned(attempt, points), busyPart);
  const summary = `Attempt ${attempt.number} had a mean utilisation of ${percent(mean)}.`;
  if (!intervals.length) return note(summary, " There are no samples to chart.");
  const most = Math.max(1, ...intervals.map(({ value }) => value));
  const { area, draw } = plot(holder, intervals, { most, format: percent });
  const method = " Each step is a mean that is estimated from samples, in which 100% stands for one busy GPU.";
  return [draw(summary, area), note(summary, method)];
}
