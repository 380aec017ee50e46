// Sends the dashboard's requests to the gateway. The token travels in a header, and never in a URL.

const KEY = "refab-token";
/** A request is given up after this long without any data. The gateway writes to an idle stream every 10 seconds. */
export const SILENCE_MS = 30_000;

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

export const isOperator = () => me.user?.role === "operator";

export const mayChange = ({ owner }) => isOperator() || (me.user?.role === "user" && owner === me.user.name);

export const mayRead = ({ owner, namespace }) =>
  !me.user || me.user.role === "operator" || owner === me.user.name || me.user.namespaces.includes(namespace);

/** The gateway has answered with an error. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class NoAnswer extends Error {
  constructor() {
    super("the gateway does not answer");
  }
}

/** After a timeout or a fault in the cluster, a change that was sent may have been made all the same. */
export const isOutcomeUnknown = (error) => error instanceof NoAnswer || error.status >= 500;

/** Adds the values to the path as a query. Empty ones are left out, and a list repeats its parameter. */
export function withQuery(path, values = {}) {
  const pairs = Object.entries(values).flatMap(([name, given]) => [given].flat().map((value) => [name, value]));
  const query = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return query ? `${path}?${query}` : path;
}

/** Browsers word a broken connection in many ways, such as "Failed to fetch". A cancelled request is no failure. */
function asNoAnswer(error) {
  throw error.name === "AbortError" ? error : new NoAnswer();
}

/** If the gateway refuses the stored token, this also sends the window a `token-refused` event. */
async function send(path, { secret = token.get(), method, body, signal }) {
  const headers = { Authorization: `Bearer ${secret}`, ...(body && { "Content-Type": "application/json" }) };
  const options = { method, headers, body: body && JSON.stringify(body), signal, cache: "no-store" };
  const reply = await fetch(`api/v1/${path}`, options).catch(asNoAnswer);
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => null);
  const refusal = new Refusal(reply.status, failure?.error?.message ?? `the gateway's answer was ${reply.status}`);
  if (reply.status === 401 && secret === token.get())
    dispatchEvent(new CustomEvent("token-refused", { detail: refusal }));
  throw refusal;
}

/** Gives the reply's JSON. The options are `method`, `body`, `signal`, and a `secret` in place of the stored token. */
export async function request(path, options = {}) {
  const signal = AbortSignal.any([AbortSignal.timeout(SILENCE_MS), options.signal].filter(Boolean));
  return (await send(path, { ...options, signal })).json().catch(asNoAnswer);
}

/** Reads a reply of JSON Lines, and yields its values in batches. A blank line gives an empty batch. */
export async function* requestLines(path, signal) {
  const connection = new AbortController();
  let heardAt = performance.now();
  const watchdog = setInterval(() => {
    if (performance.now() - heardAt > SILENCE_MS) connection.abort(new NoAnswer());
  }, 1000);
  try {
    const reply = await send(path, { signal: AbortSignal.any([connection.signal, signal].filter(Boolean)) });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinishedLine = "";
    while (true) {
      const { done, value: text } = await reader.read().catch(asNoAnswer);
      if (done) return;
      heardAt = performance.now();
      const lines = (unfinishedLine + text).split("\n");
      unfinishedLine = lines.pop();
      const values = lines.filter(Boolean).map((line) => JSON.parse(line));
      yield values.filter((value) => !value.error);
      const failure = values.find((value) => value.error);
      if (failure) throw new Refusal(503, failure.error.message);
    }
  } finally {
    clearInterval(watchdog);
    connection.abort();
  }
}
