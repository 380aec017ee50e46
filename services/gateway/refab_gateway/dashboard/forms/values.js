// Reads the values that users type, in the forms that the `refab` command takes. Each throws an error for other text.

import { sum } from "../lists.js";

const NUMBER = String.raw`(\d{1,18}(?:\.\d*)?|\.\d+)`;
const SIZE = new RegExp(String.raw`^${NUMBER}\s*(?:([kmgt])(?:i?b|i)?|(b))?$`);
const TIME_PART = new RegExp(String.raw`${NUMBER}\s*(ms|s|m|h|d)\s*`, "g");
const CLOCK = /^(?:(\d{1,6})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)$/;
const SECONDS = { d: 86400, h: 3600, m: 60, s: 1, ms: 0.001 };

const isNumber = (text) => new RegExp(`^${NUMBER}$`).test(text);

export function parseNumber(text) {
  if (!isNumber(text)) throw new Error(`“${text}” is not a number; write it like 2 or 0.5`);
  return Number(text);
}

export function parseInteger(text) {
  if (!/^[-+]?\d{1,15}$/.test(text)) throw new Error(`“${text}” is not a whole number`);
  return Number(text);
}

/** Gives bytes. The units are powers of 1024, and a bare number means MiB. */
export function parseSize(text) {
  const match = SIZE.exec(text.toLowerCase());
  if (!match) throw new Error(`“${text}” is not a size; write it like 512M, 2G or 1.5GiB`);
  return Math.round(match[1] * 1024 ** "bkmgt".indexOf(match[2] ?? match[3] ?? "m"));
}

/** Gives seconds, which is also what a bare number means. */
export function parseDuration(given) {
  const text = given.toLowerCase();
  if (isNumber(text)) return Number(text);
  const clock = CLOCK.exec(text);
  if (clock) return sum([..."dhms"].map((unit, at) => (clock[at + 1] ?? 0) * SECONDS[unit]));
  if (!text || text.replace(TIME_PART, ""))
    throw new Error(`“${given}” is not a duration; write it like 90s, 1h30m or 01:30:00`);
  return sum([...text.matchAll(TIME_PART)].map(([, count, unit]) => count * SECONDS[unit]));
}

/** Gives the words of a list that has commas or spaces between them. */
export const parseList = (text) => text.split(/[\s,]+/).filter(Boolean);
