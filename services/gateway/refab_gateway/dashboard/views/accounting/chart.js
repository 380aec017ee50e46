// Draws the allocated hours of each day, week or month as a bar that is divided among the users.

import { tip, valueFrame } from "../../charts.js";
import { h, svg } from "../../dom.js";
import { hours, number } from "../../format.js";
import { sum } from "../../lists.js";

/** The users with the most hours each get a colour. The style sheet has this many. */
const COLOURS = 6;
const HEIGHT = 220;
const LABEL_WIDTH = 72;

const axisText = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/**
 * `intervals` are `{label, hoursByUser}`, the oldest first. `users` are all their users, the one with the most hours
 * first. `unit` is a text such as "CPU hours".
 */
export function stackedBars(holder, intervals, users, unit) {
  const series = users.slice(0, COLOURS).map((user, at) => ({ name: user, kind: `series-${at}`, users: [user] }));
  const others = users.slice(COLOURS);
  if (others.length) series.push({ name: `${number(others.length)} more`, kind: "series-rest", users: others });
  const hoursOf = ({ hoursByUser }, names) => sum(names.map((name) => hoursByUser.get(name) ?? 0));
  const most = Math.max(0.01, ...intervals.map((interval) => hoursOf(interval, users)));
  // The horizontal axis counts intervals, so that months of different lengths are equally wide.
  const { x, y, draw } = valueFrame(holder, {
    start: 0,
    end: intervals.length,
    most,
    format: axisText,
    height: HEIGHT,
    withTimes: false,
  });
  const width = x(1) - x(0);
  const labelEvery = Math.ceil(LABEL_WIDTH / width);

  function bar(interval, at) {
    let top = 0;
    const parts = series.map(({ name, kind, users: names }) => {
      const value = hoursOf(interval, names);
      top += value;
      const place = { x: x(at) + width * 0.12, width: width * 0.76, y: y(top), height: y(0) - y(value) };
      return (
        value > 0 && svg("rect", { class: kind, ...place }, tip(`${interval.label}, ${name}: ${hours(value)} ${unit}`))
      );
    });
    // Labels are counted from the last interval, and that one ends with its bar where it would not fit.
    const fromEnd = intervals.length - 1 - at;
    const isCramped = fromEnd === 0 && labelEvery > 1;
    const label = { x: x(at + (isCramped ? 1 : 0.5)), y: HEIGHT + 16, "text-anchor": isCramped ? "end" : "middle" };
    return svg("g", {}, parts, fromEnd % labelEvery === 0 && svg("text", label, interval.label));
  }

  return [
    draw(`The allocated ${unit} of each user over time`, intervals.map(bar)),
    h(
      "div",
      { class: "legend" },
      series.map(({ name, kind }) => h("span", { class: kind }, name)),
    ),
  ];
}
