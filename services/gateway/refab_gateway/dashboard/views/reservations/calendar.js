// Draws a week of reservations. Each day is a row, with the time of day running from left to right.

import { tip } from "../../charts.js";
import { h, svg } from "../../dom.js";
import { plural } from "../../format.js";
import { dialogButton } from "../../forms/dialog.js";
import { withLanes } from "../../lists.js";
import { note } from "../../widgets.js";
import { dayAfter, dayText, formatDate, fullTime } from "../local_time.js";

const LANE_HEIGHT = 26;
const MOST_LANES = 8;
const MINUTES_PER_DAY = 1440;
/** A shorter reservation is drawn this long, so that it can be seen and clicked. */
const LEAST_MINUTES = 8;
const MINUTES_PER_SLOT = 30;
const HOURS = [0, 3, 6, 9, 12, 15, 18, 21];

const percentOfDay = (minutes) => `${(minutes / MINUTES_PER_DAY) * 100}%`;

/** Where a time is in a day's row. It goes by the clock, so that all rows share one axis when the clocks change. */
function minuteIn(day, time) {
  if (time >= dayAfter(day, 1)) return MINUTES_PER_DAY;
  return time < day ? 0 : time.getHours() * 60 + time.getMinutes();
}

/**
 * `reservations` have the dates `from` and `to`. `onChoose` gets the reservation whose bar is clicked. `onBook` gets a
 * free time that is clicked, and is null for a user who may not book.
 */
export function calendar(monday, reservations, { onChoose, onBook }) {
  const days = Array.from({ length: 7 }, (_, at) => dayAfter(monday, at));
  const hours = HOURS.map((hour) => svg("text", { x: percentOfDay(hour * 60), y: 12 }, String(hour).padStart(2, "0")));
  return h(
    "div",
    { class: "calendar" },
    h("div", { class: "hours", "aria-hidden": "true" }, svg("svg", { height: 18 }, hours)),
    days.map((day) => dayRow(day, reservations, onChoose, dayAfter(day, 1) > new Date() && onBook)),
  );
}

/** Gives a bar for each reservation of the day. Its `start` and `end` are minutes of the day. */
function barsOf(day, reservations) {
  const ofDay = reservations.filter(({ from, to }) => from < dayAfter(day, 1) && to > day);
  const bars = ofDay.map((reservation) => {
    const start = Math.min(minuteIn(day, reservation.from), MINUTES_PER_DAY - LEAST_MINUTES);
    return { reservation, start, end: Math.max(minuteIn(day, reservation.to), start + LEAST_MINUTES) };
  });
  return withLanes(bars);
}

function dayRow(day, reservations, onChoose, onBook) {
  const name = formatDate(day, { weekday: "short", day: "numeric", month: "short" });
  const isToday = dayText(day) === dayText(new Date());
  const bars = barsOf(day, reservations);
  const shown = bars.filter(({ lane }) => lane < MOST_LANES);
  const atMinute = (minute) => new Date(day.getFullYear(), day.getMonth(), day.getDate(), 0, minute);
  const verticalLine = (kind, minute) =>
    svg("line", { class: kind, x1: percentOfDay(minute), x2: percentOfDay(minute), y2: "100%" });

  function onclick({ currentTarget, target, clientX }) {
    if (!onBook || target.closest(".booking")) return;
    const { left, width } = currentTarget.getBoundingClientRect();
    const minute = ((clientX - left) / width) * MINUTES_PER_DAY;
    onBook(atMinute(Math.floor(minute / MINUTES_PER_SLOT) * MINUTES_PER_SLOT));
  }

  const lanes = Math.max(1, ...shown.map(({ lane }) => lane + 1));
  const track = svg(
    "svg",
    {
      class: onBook ? "track bookable" : "track",
      height: lanes * LANE_HEIGHT + 14,
      role: "img",
      "aria-label": `${name}: ${plural(bars.length, "reservation")}`,
      onclick,
    },
    svg("rect", { class: "past", width: percentOfDay(minuteIn(day, new Date())), height: "100%" }),
    HOURS.map((hour) => verticalLine("grid", hour * 60)),
    shown.map((one) => bar(one, onChoose)),
    isToday && verticalLine("now", minuteIn(day, new Date())),
  );
  return h(
    "div",
    { class: isToday ? "day today" : "day", "data-key": dayText(day) },
    h("b", {}, name),
    track,
    onBook && dialogButton("+", { "aria-label": `Book on ${name}`, open: () => onBook(atMinute(9 * 60)) }),
    bars.length > shown.length &&
      note(`${plural(bars.length - shown.length, "more reservation")} did not fit here. All are listed below.`),
  );
}

/** The inner `svg` cuts the name off at the bar's end. */
const bar = ({ reservation, start, end, lane }, onChoose) =>
  svg(
    "svg",
    {
      class: `booking ${reservation.state}`,
      "data-key": reservation.name,
      x: percentOfDay(start),
      y: lane * LANE_HEIGHT + 8,
      width: percentOfDay(end - start),
      height: LANE_HEIGHT - 2,
      onclick: () => onChoose(reservation),
    },
    tip(`${reservation.name}, ${reservation.state}: ${fullTime(reservation.from)} to ${fullTime(reservation.to)}`),
    svg("rect", { width: "100%", height: "100%", rx: 4 }),
    svg("text", { x: 5, y: 16 }, reservation.name),
  );
