// The chart of an attempt's memory beside what it asked for.

import { valueFrame } from "../../charts.js";
import { svg } from "../../dom.js";
import { peakOf, seconds, size } from "../../format.js";
import { note } from "../../widgets.js";
import { isFinished } from "./properties.js";

export function memoryChart(holder, job, attempt, { points }) {
  if (!points.length) return note(isFinished(job) ? "No samples are kept of it." : "No sample has come yet.");
  const requested = attempt.requested_memory_bytes ?? job.spec.memory_bytes;
  const peak = Math.max(attempt.peak_memory_bytes ?? 0, ...points.map((point) => point.memory_bytes));
  const [start, end] = [seconds(attempt.started_at ?? points[0].at), seconds(points.at(-1).at)];
  const { x, y, draw, right } = valueFrame(holder, {
    start,
    end,
    most: Math.max(peak, requested) * 1.05,
    format: size,
    base: 2,
    height: 170,
  });
  const steps = points.map((point) => `V${y(point.memory_bytes)}H${x(seconds(point.at))}`).join("");
  const shown = peakOf({ ...attempt, peak_memory_bytes: peak });
  const summary = `Attempt ${attempt.number} had a peak of ${shown}, and asked for ${size(requested)}.`;
  return [
    draw(
      summary,
      svg("path", { class: "used", d: `M${x(start)},${y(0)}${steps}V${y(0)}` }),
      svg("line", { class: "requested", x1: x(start), x2: right, y1: y(requested), y2: y(requested) }),
    ),
    note(summary),
  ];
}
