// Tells the user when the page is loading, and when what it shows may be out of date.

import { NoAnswer, Refusal } from "./api.js";
import { clock, now, visible } from "./format.js";

const main = document.querySelector("main");
const banner = document.querySelector("#trouble");
const statuses = new Set();

/** The state of one repeated request of the page. It counts for the banner until its signal is aborted. */
export class LoadStatus {
  /** When its data was last up to date, or null if none has come yet. */
  loadedAt = null;
  error = null;
  isSlow = false;

  constructor(signal) {
    if (signal.aborted) return;
    statuses.add(this);
    signal.addEventListener("abort", () => {
      statuses.delete(this);
      draw();
    });
    draw();
  }

  loaded() {
    this.loadedAt = now();
    this.error = null;
    this.isSlow = false;
    draw();
  }

  slow() {
    this.isSlow = true;
    draw();
  }

  failed(error) {
    this.error = error;
    if (!(error instanceof Refusal || error instanceof NoAnswer)) console.error(error);
    draw();
  }
}

export const isGatewayUnreachable = () => [...statuses].some((status) => status.error instanceof NoAnswer);

function draw() {
  const troubled = [...statuses].filter((status) => status.error || status.isSlow);
  const oldest = Math.min(...troubled.map((status) => status.loadedAt ?? Infinity));
  const isStale = oldest < Infinity;
  const cause = troubled.find((status) => status.error)?.error.message ?? "the gateway is slow to answer";
  const age = isStale ? `. This page may be out of date: it was last complete at ${clock(oldest)}.` : "";
  const text = troubled.length ? visible(cause) + age : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !text;
  main.classList.toggle("is-stale", isStale);
  main.classList.toggle(
    "is-loading",
    [...statuses].some((status) => !status.loadedAt && !status.error),
  );
}
