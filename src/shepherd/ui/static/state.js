// All that the page knows. The part that says where the reader is lives in the address, so a reload or a link comes back to it.

import { ask } from "./server.js";

/** With no `commit`, the page follows the run's head. */
const PLACE = { runId: "", commit: "", view: "Step", path: "", mode: "", query: "", rival: "" };

export const state = {
  ...PLACE,
  root: "",
  runs: null,
  pending: {}, // For each run, the verbs that the server has yet to answer.
  moves: 0, // How often the reader has gone somewhere. Each time, the graph scrolls there.
  settled: false, // Whether a view has been read. What reads every step waits for that.
  dialog: null,
  toast: null,
  split: localStorage.split === "true",
  get run() {
    return this.runs?.find((run) => run.id === this.runId) ?? this.runs?.find((run) => run.name === this.runId);
  },
  get selected() {
    return this.commit || this.run.head;
  },
};

let draw, written, toastTimer, known, asked = 0, answered = 0;

export function onChange(listener) {
  draw = listener;
}

export function set(changes = {}) {
  Object.assign(state, changes);
  // Only when the place has changed. The browser may already hold a new address, of which it has yet to tell.
  if (state.runId && address() !== written) history.replaceState(null, "", (written = address()));
  draw();
}

function address() {
  const { runId, commit, ...rest } = PLACE, changed = Object.keys(rest).filter((name) => state[name] !== rest[name]);
  const query = new URLSearchParams(changed.map((name) => [name, state[name]])).toString();
  return `#${encodeURIComponent(state.runId)}${state.commit && `/${encodeURIComponent(state.commit)}`}${query && `?${query}`}`;
}

export function readAddress() {
  const [, where, query] = location.hash.match(/^#?([^?]*)\??(.*)/s), given = new URLSearchParams(query);
  const [runId, commit = ""] = where.split("/").map((part) => new URLSearchParams(`_=${part.replaceAll("+", "%2B")}`).get("_"));
  const place = Object.fromEntries(Object.entries(PLACE).map(([name, usual]) => [name, given.get(name) ?? usual]));
  written = null;
  set({ ...place, runId: runId || (state.runs?.at(-1)?.id ?? ""), commit, moves: state.moves + 1 });
}

/** Go somewhere that the browser's Back button returns from. */
export function go(changes) {
  history.pushState(null, "", location.hash);
  select(changes.commit ?? state.commit, changes);
}

export function select(commit, more = {}) {
  Object.assign(state, more);
  set({ commit: commit === state.run?.head ? "" : commit, moves: state.moves + 1 });
}

export const choose = (runId) => go({ runId, commit: "", rival: runId === state.runId ? state.rival : "" });

/** Read the runs again. */
export async function refresh() {
  const mine = ++asked, { root, runs } = await ask("runs");
  if (mine < answered) return;
  answered = mine;
  const news = JSON.stringify([runs, Math.floor(Date.now() / 30_000)]); // Ages change too.
  if (news === known) return;
  known = news;
  set({ root, runs, runId: state.runId || (runs.at(-1)?.id ?? "") });
}

export function settle() {
  if (!state.settled) requestAnimationFrame(() => setTimeout(() => set({ settled: true })));
}

/** A warning or an error stays until it is dismissed. */
export function toast(text, tone = "") {
  clearTimeout(toastTimer);
  set({ toast: text ? { text, tone } : null });
  if (text && !tone) toastTimer = setTimeout(() => toast(""), 5000);
}
