// The page that shows the cluster's events as they happen.

import { h, update } from "../dom.js";
import { watchEvents } from "../event_stream.js";
import { eventTime, now } from "../format.js";
import { parseList } from "../forms/values.js";
import { filters, input, jobLink, note, pageTitle, period, table } from "../widgets.js";

const MOST_EVENTS = 300;
/** The lengths in seconds of the recent periods that are tried before the whole one that the user has chosen. */
const SHORTER_PERIODS = [30, 300, 3600, 86400];
const NOISY_TYPES = ["step-recorded", "state-recorded", "job-usage-sampled"];

/** The latest events that were added, the oldest first. */
class Latest {
  events = [];
  hasDropped = false;

  add(event) {
    if (this.events.push(event) <= MOST_EVENTS) return;
    this.events.shift();
    this.hasDropped = true;
  }
}

export function events(scope, query) {
  const top = h("div");
  const list = h("div", { class: "card" }, loading());
  const paused = h("input", { type: "checkbox" });
  const nextChild = scope.childScopes();

  function show(types, { job, node, device, type, last }) {
    const child = nextChild();
    const mistake = mistakeIn(types, { job, node, device, type });
    update(list, mistake ? note(mistake) : loading());
    paused.oninput = null;
    if (mistake) return;
    const wanted = { job, node, device, type: wantedTypes(types, type), told: true };
    let latest;
    let isDrawn = false;
    // Pause holds back new events, but not the first rows of a new filter.
    const draw = child.throttled(() => {
      if (!latest || (paused.checked && isDrawn)) return;
      update(list, eventTable(latest));
      isDrawn = true;
    });
    paused.oninput = draw;
    watchEvents(child, {
      query: async () => ({ ...wanted, since: job ? null : await startOfReading(child, wanted, Number(last)) }),
      collector: () => new Latest(),
      onChange(collected) {
        latest = collected;
        draw();
      },
    });
  }

  scope.repeat(async () => {
    const { types } = await scope.get("event-types");
    const span = period([300, "5 minutes"], [3600, "hour"], [86400, "day"], [30 * 86400, "30 days"]);
    const controls = [
      input("Job", "job"),
      input("Node", "node"),
      input("Device", "device", { placeholder: "NODE/DEVICE" }),
      typeInput(types),
      span,
    ];
    const form = filters(query, controls, (values) => {
      span.hidden = Boolean(values.job); // A job's events are shown however old they are.
      show(types, values);
    });
    top.append(form);
    return false;
  });
  return [pageTitle("Events", h("label", { class: "check" }, paused, "Pause")), top, list];
}

/**
 * The gateway sends the oldest events first, and a busy cluster has millions in a day. So this gives the start of the
 * shortest period that fills the page, and that of the whole `span` of seconds only if none does.
 */
async function startOfReading(scope, wanted, span) {
  for (const length of SHORTER_PERIODS.filter((one) => one < span)) {
    const since = Math.floor(now() - length);
    let count = 0;
    for await (const batch of scope.lines("events", { ...wanted, since, told: false })) {
      count += batch.length;
      if (count > MOST_EVENTS) return since;
    }
  }
  return Math.floor(now() - span);
}

const loading = () => note("Reading the events…");

/** A word names a type, or else the beginning of some, as `job-` does. */
const typesNamed = (types, word) =>
  types.includes(word) ? [word] : withoutNoisy(types).filter((type) => type.startsWith(word));
const withoutNoisy = (types) => types.filter((type) => !NOISY_TYPES.includes(type));

function wantedTypes(types, text) {
  const words = parseList(text);
  return words.length ? words.flatMap((word) => typesNamed(types, word)) : withoutNoisy(types);
}

function mistakeIn(types, { job, node, device, type }) {
  const unknown = parseList(type).find((word) => !typesNamed(types, word).length);
  if (unknown) return `${unknown} is not a type of event.`;
  if (job && !/^\d+(\.\d+)?$/.test(job)) return "Name a job by its id, such as 12 or 12.3.";
  if (node.includes("/")) return "A node's name has no slash. Put a device in the field Device.";
  if (device && !/^[^/]+\/[^/]+(\/\d+)?$/.test(device)) return "Name a device as NODE/DEVICE, or NODE/DEVICE/REGION.";
  return null;
}

/** A field for several types, which suggests how its last word could end. */
function typeInput(types) {
  const suggestions = h("datalist", { id: "event-types" });
  function suggest(text) {
    const earlierWords = text.replace(/[^\s,]*$/, "");
    update(
      suggestions,
      types.map((type) => h("option", { value: earlierWords + type })),
    );
  }
  suggest("");
  const oninput = (event) => suggest(event.target.value);
  const attributes = { list: suggestions.id, placeholder: "All but samples and records", oninput };
  return [input("Types", "type", attributes), suggestions];
}

const eventTable = ({ events: found, hasDropped }) => [
  table(
    found.toReversed(),
    (event) => event.id,
    {
      "Time|time": eventTime,
      "Source|id": (event) => event.source.split("/")[0],
      "Type|id": (event) => event.type,
      "Job|id": (event) => event.data.job && jobLink(event.data.job),
      "What|wide": ({ text, ...event }) =>
        h("details", {}, h("summary", {}, text), h("pre", {}, JSON.stringify(event, null, 2))),
    },
    "No events match.",
  ),
  hasDropped && note(`These are the latest ${MOST_EVENTS}.`),
];
