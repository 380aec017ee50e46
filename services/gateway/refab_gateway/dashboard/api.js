// Sends the dashboard's requests to the gateway. The token travels in a header, and never in a URL.

const KEY = "refab-token";
const RETRY_MS = 1000;

export const token = {
  get: () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY),
  set: (value, remember) => (remember ? localStorage : sessionStorage).setItem(KEY, value),
  forget() {
    sessionStorage.removeItem(KEY);
    localStorage.removeItem(KEY);
  },
};

/** The user who is signed in. The page uses it only to hide buttons, since the gateway checks every request. */
export const me = { user: null };

export const mayChange = ({ owner }) =>
  me.user?.role === "operator" || (me.user?.role === "user" && owner === me.user.name);

export const mayRead = ({ owner, namespace }) =>
  !me.user || me.user.role === "operator" || owner === me.user.name || me.user.namespaces.includes(namespace);

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function withQuery(path, values = {}) {
  const pairs = Object.entries(values).flatMap(([name, given]) => [given].flat().map((value) => [name, value]));
  const query = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return query ? `${path}?${query}` : path;
}

export async function request(path, { secret = token.get(), ...options } = {}) {
  const headers = { Authorization: `Bearer ${secret}` };
  const reply = await fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store" });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null);
  throw new Refusal(reply.status, body?.error?.message ?? `the gateway's answer was ${reply.status}`);
}

async function* linesOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    const values = lines.filter(Boolean).map((line) => JSON.parse(line));
    const failure = values.find((value) => value.error);
    yield [values.filter((value) => !value.error), lines.includes("")];
    if (failure) throw new Refusal(503, failure.error.message);
  }
}

const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));

/** A group of requests that are cancelled together: those of one view, or of a part of one. */
export class Scope {
  #ending = new AbortController();
  #report;

  /** `report(source, error)` is called for each failure, and with null once that source works again or has ended. */
  constructor(report, outer) {
    this.#report = report;
    this.signal = outer ? AbortSignal.any([outer, this.#ending.signal]) : this.#ending.signal;
  }

  end() {
    this.#ending.abort();
  }

  /** Gives a function that starts a child scope, and ends the child that it started before. */
  parts() {
    let part;
    return () => {
      part?.end();
      return (part = new Scope(this.#report, this.signal));
    };
  }

  async get(path, query) {
    return (await request(withQuery(path, query), { signal: this.signal })).json();
  }

  async post(path) {
    return (await request(path, { method: "POST" })).json();
  }

  /** Repeats the work while the page is visible, until the work returns false. */
  async repeat(work, ms = 1000) {
    this.signal.addEventListener("abort", () => this.#report(work, null));
    while (!this.signal.aborted) {
      let took = 0;
      try {
        const start = performance.now();
        const more = document.hidden || (await work(() => this.#report(work, null)));
        took = Math.min(performance.now() - start, 2000);
        this.#report(work, null);
        if (more === false) return;
      } catch (error) {
        if (error.name !== "AbortError" && !this.signal.aborted) this.#report(work, error);
        if (error.status < 500 && error.status !== 429) return;
      }
      await pause(Math.max(ms, 4 * took)); // A cluster that is slow to answer is asked less often.
    }
  }

  /**
   * Reads JSON Lines to their end. `take` is called with each batch of values, and with whether the stream is idle.
   * If the connection is cut, the request is sent again, and `begin` is called again.
   */
  follow(path, query, { begin = () => {}, take }) {
    return this.repeat(async (reportSuccess) => {
      // A hidden tab closes its stream, because a browser has only six connections to a host for all its tabs.
      const hiding = new AbortController();
      const signal = AbortSignal.any([this.signal, hiding.signal]);
      document.addEventListener("visibilitychange", () => hiding.abort(), { signal });
      try {
        const reply = await request(withQuery(path, query()), { signal });
        reportSuccess();
        begin();
        for await (const [values, isQuiet] of linesOf(reply)) take(values, isQuiet);
        return false;
      } finally {
        hiding.abort();
      }
    }, RETRY_MS);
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
