// The card that follows the end of a job's output, as it is written.

import { h, update } from "../dom.js";
import { plural } from "../format.js";
import { card, choice } from "../widgets.js";

const LINES = 1000;
const MOST_CHARACTERS = 200_000;

const bytesOf = (data) =>
  Uint8Array.from(atob(data.replaceAll("-", "+").replaceAll("_", "/")), (letter) => letter.charCodeAt(0));

/** The stream ends when the job is held or has ended. `onJobChange` resumes it if the job runs again. */
export function output(scope, path) {
  const screen = h("pre", { class: "output", tabindex: 0 });
  const picker = choice("Stream", "stream", [["stdout"], ["stderr"]]);
  const nextPart = scope.parts();
  let resume, isFollowing;

  function start() {
    const part = nextPart();
    const decoder = new TextDecoder();
    let [text, cursor] = ["", null];
    const draw = part.throttled(() => {
      const isAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 8;
      update(screen, text ? text.replace(/\r+\n?/g, "\n") : null);
      if (isAtEnd) screen.scrollTop = screen.scrollHeight;
    });
    function take(pieces) {
      for (const piece of pieces) {
        text += decoder.decode(bytesOf(piece.data), { stream: true });
        if (piece.missing) text += `\n[${plural(piece.missing, "byte")} missing: ${piece.cause ?? "not here yet"}]\n`;
        else if (piece.cause) text += `\n[job ${piece.job}: ${piece.cause}]\n`;
        cursor = piece.cursor;
      }
      text = text.slice(-MOST_CHARACTERS);
      draw();
    }
    resume = async () => {
      isFollowing = true;
      const query = () => ({ stream: picker.control.value, follow: true, pieces: true, tail: LINES, cursor });
      await part.follow(`${path}/logs`, query, { take });
      if (!part.signal.aborted) isFollowing = false;
    };
    draw();
    resume();
  }

  picker.oninput = start;
  start();
  let seen;
  function onJobChange({ state, attempts }) {
    const stage = `${state} ${attempts.length}`;
    if (isFollowing || stage === seen) return;
    seen = stage;
    resume();
  }
  return { card: card("Output", screen, picker), onJobChange };
}
