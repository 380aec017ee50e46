// Days, weeks and times in the browser's time zone. A day has 23 or 25 hours when the clocks change, so days are
// never counted in seconds.

export const zone = () => Intl.DateTimeFormat().resolvedOptions().timeZone;

/** The midnight that is this many days after the start of the date's day. */
export const dayAfter = (date, days) => new Date(date.getFullYear(), date.getMonth(), date.getDate() + days);
export const mondayOf = (date) => dayAfter(date, -((date.getDay() + 6) % 7));

/** As in `2027-01-05T14:00`, which is the value of a `datetime-local` field. */
export const minuteText = (date) => date.toLocaleString("sv").slice(0, -3).replace(" ", "T");
export const dayText = (date) => date.toLocaleDateString("sv");

export const formatDate = (date, parts) => date.toLocaleString("en-GB", parts).replaceAll(",", "");

/** As in `Tue 5 Jan 2027 14:00 CET`. The zone tells the two 02:30s of a night on which the clocks go back apart. */
export const fullTime = (date) =>
  formatDate(date, {
    weekday: "short",
    day: "numeric",
    month: "short",
    year: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: date.getSeconds() ? "2-digit" : undefined,
    timeZoneName: "short",
  });

/** The gateway's messages give times in UTC. */
export const withLocalTimes = (message) =>
  message.replace(/\d{4}-\d\d-\d\dT[\d:.]+Z/g, (time) => fullTime(new Date(time)));
