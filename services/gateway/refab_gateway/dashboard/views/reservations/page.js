// The page of reservations: a week's calendar, and a card for each reservation of that week.

import { actionButton } from "../../actions.js";
import { mayChange, withQuery } from "../../api.js";
import { h, update } from "../../dom.js";
import { number, plural } from "../../format.js";
import { dialogButton } from "../../forms/dialog.js";
import { matchesSearch } from "../../lists.js";
import { badge, card, fields, filters, input, legend, link, note, pageTitle } from "../../widgets.js";
import { dayAfter, dayText, formatDate, fullTime, mondayOf, zone } from "../local_time.js";
import { askToBook, mayBook } from "./booking.js";
import { calendar } from "./calendar.js";

/** The gateway lists no more than this many of the reservations that are over. */
const MOST_ENDED = 200;
const MOST_NAMES = 12;

/** A reservation that is over has the span for which it really held its resources, if it ever did. */
function withSpan(reservation) {
  const { start, end, started_at, ended_at } = reservation;
  const [from, to] = ended_at && started_at ? [started_at, ended_at] : [start, end];
  return { ...reservation, from: new Date(from), to: new Date(to), neverBegan: Boolean(ended_at && !started_at) };
}

const resourcesOf = ({ nodes, devices }) =>
  nodes.length ? nodes : devices.map((device) => `${device.node}/${device.name}`);

function usersOf({ owner, spec: { users, namespace } }) {
  if (namespace) return [...users, `the namespace ${namespace}`];
  return users.length ? users : [owner];
}

function searchableTexts(reservation) {
  const { name, owner, devices } = reservation;
  return [name, owner, ...resourcesOf(reservation), ...usersOf(reservation), ...devices.map(({ type }) => type)];
}

export function reservations(scope, query) {
  const title = h("div", { class: "row" });
  const weeks = h("nav", { class: "row", "aria-label": "Weeks" });
  const week = h("div", {}, note("Reading the reservations…"));
  const list = h("div", { class: "reservations" });
  let all, namespaces, wanted;

  function shownMonday() {
    const chosen = new Date(`${wanted.day}T00:00`);
    return mondayOf(chosen.getFullYear() >= 1970 ? chosen : new Date());
  }

  const book = (start) => askToBook(scope, start, namespaces, showWeekOf);

  function showWeekOf({ start }) {
    const day = new Date(start);
    const isShown = dayText(mondayOf(day)) === dayText(shownMonday()) && !wanted.text;
    if (!isShown && !scope.signal.aborted) location.hash = withQuery("#/reservations", { day: dayText(day) });
  }

  function draw() {
    const monday = shownMonday();
    const nextMonday = dayAfter(monday, 7);
    const weekLink = (day, text) => link("reservations", { day: day && dayText(day), text: wanted.text }, text);
    update(
      weeks,
      weekLink(dayAfter(monday, -7), "‹ Earlier"),
      weekLink(null, "This week"),
      weekLink(nextMonday, "Later ›"),
    );
    if (!all) return;
    const matches = all.filter((one) => matchesSearch(searchableTexts(one), wanted.text));
    const inWeek = matches.filter(({ from, to }) => from < nextMonday && to > monday);
    const later = matches.filter((one) => one.from >= nextMonday && !one.ended_at);
    const mayLackEnded = monday < new Date() && all.filter((one) => one.ended_at).length >= MOST_ENDED;
    const onChoose = ({ name }) => [...list.children].find((one) => one.dataset.key === name).focus();
    const onBook = mayBook(namespaces) ? book : null;
    const weekName = formatDate(monday, { day: "numeric", month: "long", year: "numeric" });
    update(
      title,
      h("span", { class: "gap" }),
      onBook && dialogButton("Book…", { class: "primary", open: () => book(monday) }),
    );
    update(
      week,
      h(
        "div",
        { class: "head" },
        note(`The week from ${weekName}, in the time zone ${zone()}.`),
        legend("scheduled", "preparing", "active", "over"),
      ),
      calendar(
        monday,
        inWeek.filter((one) => !one.neverBegan),
        { onChoose, onBook },
      ),
      !inWeek.length && note(wanted.text ? "No reservation of this week matches." : "Nothing is booked in this week."),
      later.length > 0 &&
        note(
          `After this week: ${plural(later.length, "reservation")}. The next is `,
          weekLink(later[0].from, later[0].name),
          ".",
        ),
      mayLackEnded && note(`Only the last ${MOST_ENDED} of the reservations that are over are kept.`),
    );
    update(
      list,
      inWeek.map((one) => reservationCard(scope, one)),
    );
  }

  const controls = [
    input("Search", "text", { placeholder: "A name, node or user" }),
    input("Week of", "day", { type: "date" }),
  ];
  const form = filters(query, controls, (values) => {
    wanted = values;
    draw();
  });
  scope.repeat(async () => {
    const [found, limits] = await Promise.all([
      scope.get("reservations", { ended: true }),
      scope.get("namespaces"),
      scope.identified(),
    ]);
    all = found.reservations.map(withSpan).sort((a, b) => a.from - b.from);
    namespaces = limits.namespaces;
    draw();
  }, 3000);
  return [pageTitle("Reservations", title), form, card("Calendar", week, weeks), list];
}

function names(all) {
  const rest = all.length - MOST_NAMES;
  return all.slice(0, MOST_NAMES).join(", ") + (rest > 0 ? ` and ${number(rest)} more` : "");
}

function reservationCard(scope, reservation) {
  const { name, state, from, to, failed, unloadable, ended_at } = reservation;
  const problem = (devices) => (devices.length && !ended_at ? h("span", { class: "problem" }, names(devices)) : null);
  return h(
    "section",
    { class: "card", "aria-label": `Reservation ${name}`, "data-key": name, tabindex: -1 },
    h("div", { class: "head" }, h("h2", {}, name), badge(state)),
    fields({
      From: fullTime(from),
      To: fullTime(to),
      [ended_at ? "Booked" : "Holds"]: names(resourcesOf(reservation)),
      "Out of service": problem(failed),
      "Image fails on": problem(unloadable),
      Image: reservation.spec.image,
      For: names(usersOf(reservation)),
      "Added by": reservation.owner,
    }),
    reservation.neverBegan && note("It never began."),
    !ended_at &&
      mayChange(reservation) &&
      actionButton("Remove", {
        question: `Remove the reservation ${name}? Its unfinished jobs are cancelled.`,
        doing: `Removing the reservation ${name}`,
        done: `Removed the reservation ${name}`,
        work: () => scope.post(`reservations/${name}/remove`),
      }),
  );
}
