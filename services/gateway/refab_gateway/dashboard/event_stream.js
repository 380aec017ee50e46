// Follows the cluster's events without using up the browser's connections.
//
// A browser has six connections to a host for all its tabs, and a stream holds one for as long as it is open. So the
// tabs share a few *slots* for streams, and a tab that gets none asks for its events again every few seconds.
// All other data is polled with short requests.

import { requestLines, SILENCE_MS, withQuery } from "./api.js";
import { now } from "./format.js";

const SLOTS = ["refab-stream-1", "refab-stream-2"];
const POLL_MS = 2000;

/** A lease on a slot. It is kept in localStorage, because Web Locks exist only on HTTPS and on localhost. */
class Slot {
  #key;
  #value = null;

  static takeFree() {
    const key = SLOTS.find((one) => !(JSON.parse(localStorage.getItem(one))?.expiresAt > Date.now()));
    return key ? new Slot(key) : null;
  }

  constructor(key) {
    this.#key = key;
    this.renew();
  }

  /** If two tabs take a slot at the same moment, the one that wrote first finds out here. */
  get isHeld() {
    return localStorage.getItem(this.#key) === this.#value;
  }

  renew() {
    this.#value = JSON.stringify({ holder: Math.random(), expiresAt: Date.now() + SILENCE_MS });
    localStorage.setItem(this.#key, this.#value);
  }

  release() {
    if (this.isHeld) localStorage.removeItem(this.#key);
  }
}

/**
 * Reads the events that `query()` describes, for as long as the scope lasts. `query` may be asynchronous.
 *
 * Each reading starts from the beginning, with a new object from `collector()`, whose `add` is given every event.
 * `onChange(collector, knownUntil)` is called only once all stored events are in, so a view never shows a part as the
 * whole. `knownUntil` is the time up to which the collector is complete, which is Infinity while a stream is open.
 */
export function watchEvents(scope, { query, collector, onChange }) {
  scope.repeat(async (upToDate) => {
    const wanted = await query();
    if (scope.signal.aborted || document.hidden) return; // Nothing would release a slot that was taken now.
    const slot = Slot.takeFree();
    const reading = new AbortController();
    const signal = AbortSignal.any([scope.signal, reading.signal]);
    const collected = collector();
    let knownUntil = now();
    let isLive = false;
    // The slot is freed at once, so that the next view of this tab finds it free.
    signal.addEventListener("abort", () => slot?.release());
    document.addEventListener("visibilitychange", () => reading.abort(), { signal });
    try {
      const path = withQuery("events", { ...wanted, follow: Boolean(slot), mark_live: true });
      for await (const values of requestLines(path, signal)) {
        for (const value of values) {
          if (value.live) isLive = true;
          else collected.add(value);
        }
        if (slot && !slot.isHeld) return;
        slot?.renew();
        if (isLive) {
          knownUntil = now();
          upToDate();
          onChange(collected, Infinity);
        }
      }
      if (!slot) onChange(collected, knownUntil);
    } finally {
      reading.abort();
      if (isLive && !scope.signal.aborted) onChange(collected, knownUntil);
    }
  }, POLL_MS);
}
