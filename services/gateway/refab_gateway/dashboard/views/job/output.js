// The card that shows the end of a job's output as it is written, with earlier lines and a download on request.

import { actionButton } from "../../actions.js";
import { requestLines, withQuery } from "../../api.js";
import { h, update } from "../../dom.js";
import { size } from "../../format.js";
import { card, choice, jobLink, note } from "../../widgets.js";
import { decoded, gapText, isEmpty, OutputExcerpt } from "./output_excerpt.js";
import { attemptCount, realJobId } from "./properties.js";

const STREAMS = ["stdout", "stderr"];

const mayWrite = ({ state }) => state === "pending" || state === "running";
const firstKeptAttempt = (job) => (job.spec.retry_output === "replace" ? attemptCount(job) : 1);
/** Only an attempt that has ended knows the length of its output. */
const hasWritten = (job, stream) => job.attempts.some((attempt) => attempt[`${stream}_bytes`] > 0);
const likelyStream = (job) => (hasWritten(job, "stderr") && !hasWritten(job, "stdout") ? "stderr" : "stdout");

/** Gives the card, and `onJobChange`, which must be called with each new description of the job. */
export function output(scope, job, title = "Output") {
  const screen = h("pre", { class: "output", tabindex: 0 });
  const notes = h("div", { class: "row output-notes" });
  const picker = choice(
    "Stream",
    "stream",
    STREAMS.map((stream) => [stream]),
  );
  const nextChild = scope.childScopes();
  let isChosenByUser = false;
  let excerpt, shownKey;

  function start() {
    const child = nextChild();
    const stream = picker.control.value;
    const writer = realJobId(job);
    shownKey = `${writer} ${stream}`;
    excerpt = writer && new OutputExcerpt(child, writer, stream);
    update(notes);
    update(screen, marker(writer ? "Reading its output…" : "No job of this node is shown here."));
    if (!writer) return;
    // A stage is a state and an attempt. A job that cannot write has to be read only once in each.
    let readStage, drawnCursor;
    child.repeat(async () => {
      const stage = `${job.state} ${attemptCount(job)}`;
      if (!mayWrite(job) && stage === readStage) return;
      await excerpt.readNew(firstKeptAttempt(job));
      if (stage !== readStage || excerpt.cursor !== drawnCursor) draw();
      drawnCursor = excerpt.cursor;
      readStage = stage;
    });
  }

  function draw() {
    const stream = picker.control.value;
    const other = STREAMS.find((one) => one !== stream);
    const writer = realJobId(job);
    const isCut = excerpt.hasEarlier(firstKeptAttempt(job));
    const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 8;
    const sections = sectionsOf(excerpt.pieces, attemptCount(job) > 1);
    update(screen, sections.length ? sections : marker(`No output on ${stream}${mayWrite(job) ? " yet" : ""}.`));
    if (isAtEnd) screen.scrollTop = screen.scrollHeight;
    update(
      notes,
      isCut && note("This is only the end of the output."),
      isCut && actionButton("Show earlier lines", readingEarlier),
      hasWritten(job, other) && note(`It also wrote to ${other}.`),
      writer !== job.id && note("This is the output of the node's latest job, ", jobLink(writer), "."),
    );
  }

  const readingEarlier = { doing: "Reading earlier lines", done: "Added earlier lines", work: showEarlier };

  async function showEarlier() {
    await excerpt.readEarlier(firstKeptAttempt(job));
    const oldHeight = screen.scrollHeight;
    draw();
    screen.scrollTop = screen.scrollHeight - oldHeight - screen.clientHeight / 2; // Where the added lines end.
  }

  function onJobChange(found) {
    job = found;
    if (!isChosenByUser) picker.control.value = likelyStream(job);
    if (shownKey !== `${realJobId(job)} ${picker.control.value}`) start();
  }

  picker.oninput = () => {
    isChosenByUser = true;
    start();
  };
  const downloadButton = actionButton("Download", {
    doing: `Downloading the output of job ${job.id}`,
    done: (file) => `Saved ${size(file.size)} as ${file.name}`,
    work: () => download(job.id, picker.control.value),
  });
  return { card: card(title, [notes, screen], h("div", { class: "row" }, picker, downloadButton)), onJobChange };
}

const marker = (text, kind = "") => h("span", { class: `marker ${kind}` }, text);

/** The text of the pieces, with markers for gaps and, if `withHeadings`, a heading for each attempt. */
function sectionsOf(pieces, withHeadings) {
  const attempts = Map.groupBy(
    pieces.filter((piece) => !isEmpty(piece)),
    (piece) => piece.attempt,
  );
  return [...attempts].map(([attempt, own]) => {
    const decoder = new TextDecoder();
    const parts = [""];
    for (const piece of own) {
      parts[parts.length - 1] += decoder.decode(piece.bytes, { stream: true });
      if (gapText(piece)) parts.push(marker(gapText(piece)), "");
    }
    const shown = parts.map((part) => (typeof part === "string" ? part.replace(/\r+\n?/g, "\n") : part));
    return [withHeadings && marker(`Attempt ${attempt}`, "attempt"), shown];
  });
}

/** Saves the whole stream, even if the user leaves the page. A plain link could not send the token. */
async function download(id, stream) {
  const parts = [];
  for await (const batch of requestLines(withQuery(`jobs/${id}/logs`, { stream, pieces: true }))) {
    const contents = batch.map(decoded).map((piece) => (gapText(piece) ? `\n${gapText(piece)}\n` : piece.bytes));
    parts.push(new Blob(contents));
  }
  const file = new File(parts, `job-${id}.${stream}.txt`);
  const href = URL.createObjectURL(file);
  h("a", { href, download: file.name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return file;
}
