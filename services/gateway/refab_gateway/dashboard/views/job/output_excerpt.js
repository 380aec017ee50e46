// Reads the end of a job's output, and more of it in either direction.

import { plural } from "../../format.js";
import { sum } from "../../lists.js";

const LINES = 1000;
/** How much of the end is kept, and how much more each request for earlier lines reads. */
const STEP_BYTES = 200_000;
/** Once the user has asked for earlier lines, this much new output can come before those lines are dropped. */
const SPARE_BYTES = 2_000_000;
const NEWLINE = 10;

/** Adds the piece's `bytes`, and the offsets in its attempt's output at which it starts and ends. */
export function decoded({ data = "", ...piece }) {
  const bytes = Uint8Array.from(atob(data.replaceAll("-", "+").replaceAll("_", "/")), (one) => one.charCodeAt(0));
  const end = Number(piece.cursor.split(":")[2]);
  return { ...piece, bytes, start: end - bytes.length - (piece.missing ?? 0), end };
}

/** What to show in place of a piece that the cluster does not have, or null for an ordinary piece. */
export function gapText({ job, missing, cause }) {
  if (missing) return `[${plural(missing, "byte")} missing: ${cause ?? "not here yet"}]`;
  return cause ? `[job ${job}: ${cause}]` : null;
}

const sizeOf = (pieces) => sum(pieces.map((piece) => piece.bytes.length));
export const isEmpty = (piece) => piece.end === piece.start;
const hasOutputBefore = (piece, firstAttempt) => piece.start > 0 || piece.attempt > firstAttempt;

/** Drops at least `count` bytes from a piece's start, and then the rest of a line that this has cut. */
function withoutStart(piece, count) {
  const lineEnd = piece.bytes.indexOf(NEWLINE, count);
  const dropped = lineEnd >= 0 && lineEnd + 1 < piece.bytes.length ? lineEnd + 1 : count;
  return { ...piece, bytes: piece.bytes.slice(dropped), start: piece.start + dropped };
}

/** An unbroken part of one stream of a job's output, which reaches up to its end. */
export class OutputExcerpt {
  /** The pieces in order. The first may be empty, and then only marks where the excerpt starts. */
  pieces = [];
  #mostBytes = STEP_BYTES;
  #scope;
  #job;
  #stream;

  constructor(scope, job, stream) {
    this.#scope = scope;
    this.#job = job;
    this.#stream = stream;
  }

  /** Whether output before the excerpt exists, given the first attempt whose output the job keeps. */
  hasEarlier(firstAttempt) {
    return this.pieces.length > 0 && hasOutputBefore(this.pieces[0], firstAttempt);
  }

  /** Where the excerpt ends, in the gateway's notation. */
  get cursor() {
    return this.pieces.at(-1)?.cursor;
  }

  /** Adds what the job has written since the last call. If that is more than the excerpt keeps, it skips to the end. */
  async readNew(firstAttempt) {
    let bytesRead = 0;
    for await (const piece of this.#read({ tail: LINES, cursor: this.cursor })) {
      bytesRead += piece.bytes.length;
      if (bytesRead > this.#mostBytes) break;
      this.pieces.push(piece);
      this.#dropOldest();
    }
    if (bytesRead <= this.#mostBytes) return;
    const end = await this.#readEnd();
    this.pieces = [...(await this.#readPreceding(end[0], firstAttempt)), ...end];
    this.#dropOldest();
  }

  async readEarlier(firstAttempt) {
    this.#mostBytes = sizeOf(this.pieces) + STEP_BYTES + SPARE_BYTES;
    const [first] = this.pieces;
    const earlier = await this.#readPreceding(first, firstAttempt);
    if (first !== this.pieces[0]) return this.readEarlier(firstAttempt); // New output has pushed it out meanwhile.
    this.pieces = [...earlier, ...this.pieces];
  }

  /** Reads up to `STEP_BYTES` before the piece. It goes back past the attempts that wrote nothing. */
  async #readPreceding(piece, firstAttempt) {
    const found = [];
    let first = piece;
    while (hasOutputBefore(first, firstAttempt) && found.every(isEmpty)) {
      const earlier = await (first.start > 0 ? this.#readBefore(first) : this.#readEnd(first.attempt - 1));
      if (!earlier.length) break;
      found.unshift(...earlier);
      first = found[0];
    }
    return found;
  }

  async #readBefore({ attempt, start }) {
    const from = Math.max(0, start - STEP_BYTES);
    const found = [];
    for await (const piece of this.#read({ attempt, cursor: `${this.#job}:${attempt}:${from}` })) {
      const wanted = Math.min(piece.end, start) - piece.start;
      const missing = piece.missing && wanted;
      found.push({ ...piece, bytes: piece.bytes.slice(0, wanted), missing, end: piece.start + wanted });
      if (piece.end >= start) break;
    }
    if (from > 0 && found.length) found[0] = withoutStart(found[0], 0);
    return found;
  }

  /** Gives an empty piece that marks the end of the attempt, by default the last, and anything that came after it. */
  async #readEnd(attempt) {
    const found = [];
    for await (const piece of this.#read({ attempt, tail: 0 })) found.push(piece);
    return found;
  }

  async *#read(query) {
    const batches = this.#scope.lines(`jobs/${this.#job}/logs`, { stream: this.#stream, pieces: true, ...query });
    for await (const batch of batches) yield* batch.map(decoded);
  }

  #dropOldest() {
    let excess = sizeOf(this.pieces) - this.#mostBytes;
    while (excess > 0 && excess >= this.pieces[0].bytes.length) excess -= this.pieces.shift().bytes.length;
    if (excess > 0) this.pieces[0] = withoutStart(this.pieces[0], excess);
  }
}
