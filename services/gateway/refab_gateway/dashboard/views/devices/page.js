// The page of devices: a card for each region, and a timeline of its loads and jobs.

import { h, update } from "../../dom.js";
import { watchEvents } from "../../event_stream.js";
import { now, number } from "../../format.js";
import { matchesSearch } from "../../lists.js";
import { badge, card, filters, input, legend, note, period } from "../../widgets.js";
import { RegionHistory } from "./region_history.js";
import { timeline } from "./timeline.js";

const MOST_REGIONS = 60;
const NO_ACCELERATOR = "The accelerator service does not answer, so failed loads are not shown.";

export function devices(scope, query) {
  const cards = h("div", { class: "regions" });
  const chart = h("div");
  const problem = h("p", { class: "problem", role: "alert" });
  const nextChild = scope.childScopes();
  const controls = [
    input("Search", "text", { placeholder: "A node, device or image" }),
    period([300, "5 minutes"], [60, "minute"], [3600, "hour"], [86400, "day"]),
  ];
  const form = filters(query, controls, ({ text, last }) => {
    const child = nextChild();
    const span = Number(last);
    let history, knownUntil, shown;
    const drawTimeline = child.throttled(() =>
      update(chart, history && shown ? timeline(chart, shown, history, knownUntil, span) : loading()),
    );
    update(chart, loading());
    watchEvents(child, {
      query: () => ({ type: RegionHistory.TYPES, since: Math.floor(now() - span - RegionHistory.LOOK_BACK_SECONDS) }),
      collector: () => new RegionHistory(),
      onChange(collected, until) {
        if (!history) drawTimeline();
        history = collected;
        knownUntil = until;
      },
    });
    child.repeat(async () => {
      const reply = await child.get("devices");
      update(problem, reply.lacks_failed_loads && NO_ACCELERATOR);
      const all = reply.devices.flatMap((device) =>
        device.regions.map((region) => ({ ...region, device, id: `${device.node}/${device.name}/${region.index}` })),
      );
      const found = all.filter((region) => matchesSearch([`${region.id} ${region.image ?? ""}`], text));
      shown = found.slice(0, MOST_REGIONS);
      update(
        cards,
        shown.map(regionCard),
        found.length > shown.length && note(`${shown.length} of ${number(found.length)} regions. Search for others.`),
        !found.length && note(all.length ? "No regions match." : "No node has a device."),
      );
      drawTimeline();
    });
  });
  return [
    h("h1", {}, "Devices"),
    form,
    problem,
    cards,
    card("Timeline", chart, legend("load", "running", "succeeded", "failed", "cancelled", "lost", "interrupted")),
  ];
}

const loading = () => note("Reading the events of this period…");

function regionCard({ id, device, state, image, pinned, functions, reason, failed_loads: failedLoads = [] }) {
  const instances = ({ used, total }) =>
    total > 12
      ? h("progress", { value: used, max: total })
      : Array.from({ length: total }, (_, at) => h("i", { class: at < used ? "on" : "" }));
  return h(
    "section",
    { class: "card region", "data-key": id, "aria-label": id },
    h("div", { class: "head" }, h("h2", {}, id), badge(state === "blank" && failedLoads.length ? "failing" : state)),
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
    failedLoads.map(failedLoad),
  );
}

const failedLoad = ({ image, error, quarantine }) =>
  h(
    "p",
    { class: "note failed-load" },
    h("strong", {}, `The last load of ${image} failed`),
    h("span", { class: "sentence" }, quarantine ?? error),
  );
