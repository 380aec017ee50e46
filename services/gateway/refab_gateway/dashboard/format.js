// Formats times, sizes and other values for people to read.

export const STATES = ["pending", "running", "held", "succeeded", "failed", "cancelled"];

/** Times are in seconds since 1970, unless they are the API's texts in RFC 3339. `seconds` converts those. */
export const now = () => Date.now() / 1000;
export const seconds = (time) => Date.parse(time) / 1000;
export const number = (value) => value.toLocaleString("en");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (fraction) => `${Math.round(fraction * 100)}%`;
export const hours = (value) =>
  value > 0 && value < 0.01
    ? "<0.01"
    : value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
/** The Swedish locale writes dates as ISO 8601 does: `2027-01-05 14:00:00`. */
export const dateAndTime = (time) => new Date(time).toLocaleString("sv");

/** The time of day, with the date unless that is today. */
export function eventTime({ time }) {
  const isToday = new Date(time).toDateString() === new Date(now() * 1000).toDateString();
  return isToday ? clock(seconds(time)) : dateAndTime(time);
}

export function size(bytes) {
  if (bytes === null) return "";
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** An attempt's peak of memory, and that of GPU memory if it was measured. */
export function peakAndGpuPeakOf(attempt) {
  const usage = attempt?.usage;
  if (!usage?.gpu_peak_is_lower_bound) return peakOf(attempt);
  return `${peakOf(attempt)}; GPU: at least ${size(usage.gpu_peak_memory_bytes)}`;
}

export function peakOf(attempt) {
  const shown = size(attempt?.peak_memory_bytes ?? null);
  return shown && attempt.usage?.peak_is_lower_bound ? `at least ${shown}` : shown;
}

export function duration(length) {
  if (length < 1) return `${Math.max(0, Math.round(length * 1000))}ms`;
  if (length < 10) return `${Number(length.toFixed(1))}s`;
  const whole = Math.round(length);
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "m"],
    [whole % 60, "s"],
  ];
  const units = parts.slice(parts.findIndex(([count]) => count >= 1)).slice(0, 2);
  return units
    .filter(([count]) => count >= 1)
    .map(([count, unit]) => Math.floor(count) + unit)
    .join(" ");
}

export const elapsed = (attempt) =>
  attempt?.started_at
    ? duration((attempt.ended_at ? seconds(attempt.ended_at) : now()) - seconds(attempt.started_at))
    : "";

/** As in `3 running, 1 failed`. */
export const countsText = (counts) =>
  Object.entries(counts)
    .filter(([, count]) => count)
    .map(([state, count]) => `${number(count)} ${state}`)
    .join(", ");

/** As in `2 × gzip, 4 × sha256`. */
export const functionsText = (functions) =>
  Object.entries(functions)
    .map(([name, count]) => `${count} × ${name}`)
    .join(", ");

/** Joins the words as a shell would need them. */
export const quoted = (words) =>
  words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`)).join(" ");

/** Shows control characters, and those that reorder the text around them, as escapes. */
export const visible = (text) =>
  text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (letter) => {
    const code = letter.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
