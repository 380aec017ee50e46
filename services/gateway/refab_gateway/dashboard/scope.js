// How a view loads its data. `scope.repeat` also retries after a failure, and warns about old data.

import { me, request, requestLines, withQuery } from "./api.js";
import { LoadStatus } from "./status.js";

/** Work that has no result after this long is reported as slow. */
const SLOW_MS = 4000;
/** Work that has failed is tried again after this long at most, however rarely it is otherwise repeated. */
const RETRY_MS = 2000;

const refreshes = new EventTarget();

/** Makes all repeated work run again now, such as after the user has changed something. */
export const refresh = () => refreshes.dispatchEvent(new Event("refresh"));

document.addEventListener("visibilitychange", refresh);

function pause(ms) {
  return new Promise((resolve) => {
    const resume = () => {
      refreshes.removeEventListener("refresh", resume);
      resolve();
    };
    refreshes.addEventListener("refresh", resume);
    setTimeout(resume, ms);
  });
}

/** A group of requests that are cancelled together: those of one view, or of a part of one. */
export class Scope {
  #ending = new AbortController();

  constructor(outer) {
    this.signal = outer ? AbortSignal.any([outer, this.#ending.signal]) : this.#ending.signal;
  }

  end() {
    this.#ending.abort();
  }

  /** Gives a function that starts a child scope, and ends the child that it started before. */
  childScopes() {
    let child;
    return () => {
      child?.end();
      child = new Scope(this.signal);
      return child;
    };
  }

  get(path, query) {
    return request(withQuery(path, query), { signal: this.signal });
  }

  /** Yields the values of a JSON Lines reply in batches. To follow a stream, see `event_stream.js`. */
  lines(path, query) {
    return requestLines(withQuery(path, query), this.signal);
  }

  /** Waits until `me.user` is known, which a view needs before it can say what the user may do. */
  async identified() {
    me.user ??= (await this.get("whoami")).user;
  }

  /** A change is not cancelled with its scope, so that leaving the page cannot lose it. */
  post(path, body) {
    return request(path, { method: "POST", body });
  }

  /**
   * Repeats the work while the page is visible, until it returns false or the gateway refuses it for good.
   * Work that lasts, such as reading a stream, calls its argument whenever what it shows is up to date.
   */
  async repeat(work, ms = 1000) {
    const status = new LoadStatus(this.signal);
    while (!this.signal.aborted) {
      const start = performance.now();
      if (!document.hidden && !(await this.#runOnce(work, status))) return;
      const took = Math.min(performance.now() - start, 2000);
      // A cluster that is slow to answer is asked less often.
      await pause(status.error ? Math.min(ms, RETRY_MS) : Math.max(ms, 4 * took));
    }
  }

  /** Gives whether the work should run again. */
  async #runOnce(work, status) {
    const slowTimer = setTimeout(() => status.slow(), SLOW_MS);
    const upToDate = () => {
      clearTimeout(slowTimer);
      status.loaded();
    };
    try {
      const more = await work(upToDate);
      upToDate();
      return more !== false;
    } catch (error) {
      if (error.name !== "AbortError") status.failed(error);
      const isRefusedForGood = error.status < 500 && error.status !== 429;
      return !isRefusedForGood;
    } finally {
      clearTimeout(slowTimer);
    }
  }

  /** Gives a function that schedules `draw`. However often it is called, `draw` runs only a few times a second. */
  throttled(draw) {
    let timer = null;
    return () => {
      timer ??= setTimeout(() => {
        timer = null;
        if (!this.signal.aborted) draw();
      }, 150);
    };
  }
}
