// The card that lists a job's events.

import { h, update } from "../../dom.js";
import { eventTime, now, plural, seconds } from "../../format.js";
import { card, note, table } from "../../widgets.js";
import { attemptKey, isFinished } from "./properties.js";

const MOST_EVENTS = 200;
/** Some events, such as the release of the job's allocation, come a little after its end. */
const SECONDS_AFTER_END = 10;
const REFRESH_MS = 3000;

/** Gives the card, and `onJobChange`. The events are read at each change, and then until the job has finished. */
export function story(scope, path) {
  const list = h("div", { class: "story", tabindex: 0 }, note("Reading its events…"));
  const nextChild = scope.childScopes();
  const columns = {
    "Time|time": eventTime,
    "Event|id": (event) => event.type,
    "What|wide": (event) => event.text,
  };
  let shownKey;

  function onJobChange(job) {
    // A job that is rescued can fail again between two polls, so its state alone may show no change.
    const key = `${job.state} ${attemptKey(job)}`;
    if (key === shownKey) return;
    shownKey = key;
    const ended = job.state !== "cancelled" && job.attempts.at(-1)?.ended_at;
    const until = isFinished(job) ? (ended ? seconds(ended) : now()) + SECONDS_AFTER_END : Infinity;
    const child = nextChild();
    child.repeat(async () => {
      const askedAt = now();
      let latest = [];
      let count = 0;
      for await (const events of child.lines(`${path}/story`)) {
        latest = [...latest, ...events].slice(-MOST_EVENTS);
        count += events.length;
      }
      update(
        list,
        count > latest.length && note(`These are the latest ${MOST_EVENTS} of its ${plural(count, "event")}.`),
        table(latest, (event) => event.id, columns, "No events are kept of it."),
      );
      return askedAt < until;
    }, REFRESH_MS);
  }
  return { card: card("Story", list), onJobChange };
}
