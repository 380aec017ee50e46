// The page that shows the hours that each user has had, over time and in all.

import { isOperator, me } from "../../api.js";
import { h, update } from "../../dom.js";
import { duration, hours, number, percent } from "../../format.js";
import { matchesSearch } from "../../lists.js";
import { card, choice, filters, input, note, pageOf, period, table } from "../../widgets.js";
import { dayAfter, formatDate, mondayOf, zone } from "../local_time.js";
import { stackedBars } from "./chart.js";

const REFRESH_MS = 30_000;
const RESOURCES = { cpu: "CPU hours", gpu: "GPU hours", fpga: "FPGA hours" };
const PERIODS = {
  "30d": { text: "30 days", every: "day", count: 30 },
  "7d": { text: "7 days", every: "day", count: 7 },
  "13w": { text: "13 weeks", every: "week", count: 13 },
  "12m": { text: "12 months", every: "month", count: 12 },
};
/** The start of the interval that lies `back` intervals before that of the date. */
const START_OF = {
  day: (date, back) => dayAfter(date, -back),
  week: (date, back) => dayAfter(mondayOf(date), -7 * back),
  month: (date, back) => new Date(date.getFullYear(), date.getMonth() - back),
};

/** The last interval of a period is the present one. */
async function readAccounts(scope, { every, count }) {
  const starts = Array.from({ length: count }, (_, at) => START_OF[every](new Date(), count - 1 - at));
  const wanted = { by: "user", since: starts[0].toISOString(), time_zone: zone() };
  // The totals cannot be added up from the series, because a job counts in each interval in which it ran.
  const [totals, series] = await Promise.all([
    scope.get("accounting", wanted),
    scope.get("accounting", { ...wanted, every }),
  ]);
  return { every, starts, totals: totals.rows, series: series.rows, isComplete: totals.is_complete };
}

const userOf = (row) => row.key ?? "(others)";

export function accounting(scope, query) {
  const remarks = note();
  const chart = h("div");
  const list = h("div");
  const nextChild = scope.childScopes();
  let accounts, wanted;

  function draw() {
    if (!accounts) {
      for (const holder of [chart, list]) update(holder, note("Reading the accounts…"));
      return;
    }
    const { page, ...chosen } = wanted;
    const figure = `${chosen.resource}_hours`;
    const unit = RESOURCES[chosen.resource];
    const totals = accounts.totals
      .filter((row) => matchesSearch([userOf(row)], chosen.user))
      .sort((a, b) => b[figure] - a[figure]);
    const users = totals.filter((row) => row[figure] > 0).map(userOf);
    const intervals = intervalsOf(accounts, figure);
    const hasHours = intervals.some(({ hoursByUser }) => users.some((user) => hoursByUser.get(user) > 0));
    const who = chosen.user ? "user who matches" : "user";
    const { rows, pager } = pageOf(totals, page, "accounting", chosen);
    update(
      remarks,
      `Allocated hours for each ${accounts.every}, in the time zone ${zone()}.`,
      ` The last ${accounts.every} is not over yet.`,
      !isOperator() && ` Only your namespaces are counted: ${me.user.namespaces.join(", ")}.`,
      !accounts.isComplete && h("b", {}, " The jobs from before the last upgrade are still being counted."),
    );
    update(
      chart,
      hasHours ? stackedBars(chart, intervals, users, unit) : note(`No ${who} has had ${unit} in this period.`),
    );
    update(list, table(rows, userOf, columnsFor(totals), `No ${who} has had anything in this period.`), pager);
  }

  function load(span) {
    const child = nextChild();
    accounts = null;
    child.repeat(async () => {
      [accounts] = await Promise.all([readAccounts(child, span), child.identified()]);
      draw();
    }, REFRESH_MS);
  }

  const controls = [
    period(...Object.entries(PERIODS).map(([value, { text }]) => [value, text])),
    choice("Chart", "resource", Object.entries(RESOURCES)),
    input("User", "user"),
  ];
  const form = filters(query, controls, (values) => {
    if (values.last !== wanted?.last) load(PERIODS[values.last]);
    wanted = values;
    draw();
  });
  addEventListener("resize", scope.throttled(draw), { signal: scope.signal });
  return [h("h1", {}, "Accounting"), form, remarks, card("Over time", chart), card("Totals", list)];
}

function intervalsOf({ every, starts, series }, figure) {
  const parts = every === "month" ? { month: "short", year: "numeric" } : { day: "numeric", month: "short" };
  const rows = Map.groupBy(series, (row) => START_OF[every](new Date(row.start), 0).getTime());
  return starts.map((start) => ({
    label: formatDate(start, parts),
    hoursByUser: new Map(rows.get(start.getTime())?.map((row) => [userOf(row), row[figure]])),
  }));
}

/** The columns of devices that nobody has had are left out. */
function columnsFor(totals) {
  const orUnknown = (format, value) => (value === null ? "–" : format(value));
  const columns = { "User|name": userOf, "Jobs|number": (row) => number(row.jobs) };
  for (const [resource, unit] of Object.entries(RESOURCES)) {
    const [allocated, idle] = [`${resource}_hours`, `unused_reserved_${resource}_hours`];
    const name = resource.toUpperCase();
    if (resource !== "cpu" && !totals.some((row) => row[allocated])) continue;
    columns[`${unit}|number`] = (row) => hours(row[allocated]);
    if (totals.some((row) => row[idle]))
      columns[`Of those, booked but idle|number ${resource}`] = (row) => hours(row[idle]);
    if (resource !== "fpga")
      columns[`${name} efficiency|number`] = (row) => orUnknown(percent, row[`${resource}_efficiency`]);
  }
  return { ...columns, "Mean wait|number": (row) => orUnknown(duration, row.mean_wait_seconds) };
}
