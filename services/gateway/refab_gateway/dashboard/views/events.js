// The page that shows the cluster's events as they happen.

import { h, update } from "../dom.js";
import { clock, now, seconds } from "../format.js";
import { choice, filters, input, jobLink, note, period, table } from "../widgets.js";

const MOST_EVENTS = 300;
const NOISY_TYPES = ["step-recorded", "state-recorded", "job-usage-sampled"];

export function events(scope, query) {
  const [top, list] = [h("div"), h("div", { class: "card" })];
  const paused = h("input", { type: "checkbox" });
  const nextPart = scope.parts();
  let latest = [];
  const draw = scope.throttled(() => paused.checked || update(list, eventTable(latest)));
  paused.oninput = draw;

  scope.repeat(async () => {
    const { types } = await scope.get("event-types");
    const controls = [
      input("Job", "job"),
      input("Node", "node"),
      input("Device", "device", { placeholder: "NODE/DEVICE" }),
      choice("Type", "type", [["", "all but samples and records"], ...types.map((type) => [type])]),
      period([300, "5 minutes"], [3600, "hour"], [86400, "day"], [30 * 86400, "30 days"]),
    ];
    const form = filters(query, controls, ({ job, node, device, type, last }) => {
      const wanted = { job, node, device, type: type || types.filter((one) => !NOISY_TYPES.includes(one)) };
      const begin = () => {
        latest = [];
        draw();
      };
      begin();
      nextPart().follow(
        "events",
        () => ({ ...wanted, since: Math.floor(now() - (Number(last) || 300)), follow: true, told: true }),
        {
          begin,
          take(more) {
            latest = [...latest, ...more].slice(-MOST_EVENTS);
            draw();
          },
        },
      );
    });
    top.append(form);
    return false;
  });
  return [
    h("div", { class: "row title" }, h("h1", {}, "Events"), h("label", { class: "check" }, paused, "Pause")),
    top,
    list,
  ];
}

const eventTable = (found) => [
  table(
    found.toReversed(),
    (event) => event.id,
    {
      "Time|time": (event) => clock(seconds(event.time)),
      "Source|id": (event) => event.source.split("/")[0],
      "Type|id": (event) => event.type,
      "Job|id": (event) => event.data.job && jobLink(event.data.job),
      "What|wide": ({ text, ...event }) =>
        h("details", {}, h("summary", {}, text || "data"), h("pre", {}, JSON.stringify(event, null, 2))),
    },
    "No events match.",
  ),
  found.length === MOST_EVENTS && note(`These are the latest ${MOST_EVENTS}.`),
];
