// The dialog that books nodes or devices, and the rule for who is offered it.

import { isOperator, me } from "../../api.js";
import { h, update } from "../../dom.js";
import { duration } from "../../format.js";
import { field, openDialog } from "../../forms/dialog.js";
import { parseDuration, parseInteger, parseList } from "../../forms/values.js";
import { choice } from "../../widgets.js";
import { fullTime, minuteText, withLocalTimes, zone } from "../local_time.js";

const FIVE_MINUTES_MS = 300_000;
const KINDS = [
  ["type", "Any devices of a type"],
  ["devices", "Particular devices"],
  ["nodes", "Whole nodes"],
];

/** The namespaces within whose limits the user may book. */
const allowedIn = (namespaces) =>
  namespaces.filter((one) => isOperator() || (me.user.namespaces.includes(one.name) && one.max_reservation_duration));

export const mayBook = (namespaces) => isOperator() || (me.user.role === "user" && allowedIn(namespaces).length > 0);

/** The start is at first `wanted`, or a little after now if that is later. `onBooked` gets the reservation. */
export function askToBook(scope, wanted, namespaces, onBooked) {
  const soon = Math.ceil((Date.now() + FIVE_MINUTES_MS) / FIVE_MINUTES_MS) * FIVE_MINUTES_MS;
  const allowed = allowedIn(namespaces);
  // A booking that names no namespace has the limits of the user's first one.
  const limitsOf = (name) => !isOperator() && allowed.find((one) => one.name === (name || me.user.namespaces[0]));
  const forNamespaces = [...(isOperator() || limitsOf("") ? [["", "none"]] : []), ...allowed.map(({ name }) => [name])];
  const fieldsByKind = {
    type: [
      field("Device type", "device_type", { list: "device-types" }),
      field("How many", "count", { value: 1, inputmode: "numeric" }),
    ],
    devices: [field("Devices", "devices", { class: "long", list: "device-names", placeholder: "n1/fpga0, n2/gpu0" })],
    nodes: [field("Nodes", "nodes", { class: "long", list: "node-names", placeholder: "n1, n2" })],
  };
  const summary = h("p", { class: "note", role: "status" });
  const form = openDialog(scope, {
    title: "Book nodes or devices",
    content: [
      h(
        "div",
        { class: "fields" },
        field("Name", "name", { required: true }),
        choice("What to book", "kind", KINDS),
        Object.values(fieldsByKind),
        field(`Start (${zone()})`, "start", {
          type: "datetime-local",
          required: true,
          value: minuteText(new Date(Math.max(wanted, soon))),
        }),
        field("Duration", "duration", { required: true, value: "1h" }),
        field("For the users", "users", { placeholder: me.user.name }),
        choice("For the namespace", "namespace", forNamespaces),
        field("Image to load by the start", "image", { class: "long", list: "image-names", placeholder: "none" }),
      ),
      summary,
    ],
    submitLabel: "Book",
    actionOf(values, key) {
      const reservation = specOf(values);
      return {
        doing: `Booking ${reservation.name}`,
        done: (booked) => `Booked ${booked.name} from ${fullTime(new Date(booked.start))}`,
        work: () => scope.post("reservations", { reservation, key }).then(booked, refused),
      };
    },
  });

  function booked(reservation) {
    onBooked(reservation);
    return reservation;
  }

  function refused(error) {
    error.message = withLocalTimes(error.message);
    throw error;
  }

  function adapt() {
    const { kind, start, duration: length, namespace, users } = form.elements;
    for (const [name, labels] of Object.entries(fieldsByKind)) {
      for (const label of labels) {
        label.hidden = name !== kind.value;
        label.control.required = !label.hidden;
      }
    }
    users.placeholder = namespace.value ? "" : me.user.name;
    update(summary, describeSpan(start.value, length.value.trim()), describeLimits(limitsOf(namespace.value)));
  }

  form.addEventListener("input", adapt);
  adapt();
  scope.repeat(async () => {
    form.append(...(await suggestions(scope)));
    return false;
  });
}

/** A `Date` would quietly move a time that is skipped when the clocks go forward. */
function parseStart(text) {
  const start = new Date(text);
  if (minuteText(start) !== text) throw new Error(`there is no time ${text.replace("T", " ")} in ${zone()}`);
  return start;
}

function specOf(values) {
  const resources = {
    type: () => ({ device_type: values.device_type, count: parseInteger(values.count) }),
    devices: () => ({ devices: parseList(values.devices) }),
    nodes: () => ({ nodes: parseList(values.nodes) }),
  };
  return {
    name: values.name,
    start: parseStart(values.start).toISOString(),
    duration: parseDuration(values.duration),
    ...resources[values.kind](),
    users: parseList(values.users),
    namespace: values.namespace || null,
    image: values.image || null,
  };
}

function describeSpan(startText, lengthText) {
  try {
    const start = parseStart(startText);
    const end = new Date(start.getTime() + parseDuration(lengthText) * 1000);
    const inUtc = start.getTimezoneOffset() ? ` (${start.toISOString().slice(0, 16).replace("T", " ")} UTC)` : "";
    return `From ${fullTime(start)}${inUtc} to ${fullTime(end)}. Other jobs that are in the way then are evicted.`;
  } catch {
    return null; // The user may still be typing. Sending the form says what is wrong.
  }
}

function describeLimits(namespace) {
  if (!namespace) return null;
  const ahead = namespace.max_reservation_ahead ? `, and up to ${duration(namespace.max_reservation_ahead)} ahead` : "";
  return ` You may book for up to ${duration(namespace.max_reservation_duration)}${ahead}.`;
}

async function suggestions(scope) {
  const [{ nodes }, { devices }, { images }] = await Promise.all(
    ["nodes", "devices", "images"].map((path) => scope.get(path)),
  );
  const lists = {
    "device-types": [...devices.map((device) => device.type), ...nodes.flatMap((node) => node.gpu_models)],
    "device-names": devices.map((device) => `${device.node}/${device.name}`),
    "node-names": nodes.map((node) => node.name),
    "image-names": images.filter((image) => !image.owner).map((image) => image.name),
  };
  const optionsOf = (values) => [...new Set(values)].map((value) => h("option", { value }));
  return Object.entries(lists).map(([id, values]) => h("datalist", { id }, optionsOf(values)));
}
