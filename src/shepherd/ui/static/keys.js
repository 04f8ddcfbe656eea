// The keyboard.

import * as act from "./actions.js";
import { Apply } from "./apply.js";
import { Dialog, open } from "./dialog.js";
import { factsOf, h } from "./dom.js";
import { ask } from "./server.js";
import { choose, go, select, state, toast } from "./state.js";
import { VIEWS } from "./views/index.js";

const HELP = [
  ["j k", "the next step, or the one before"], ["↓ ↑", "the next row, or the one above"], ["Home End", "the first row, or the run's head"],
  ["] [", "the next run, or the one before"], [`1 to ${Object.keys(VIEWS).length}`, Object.keys(VIEWS).join(", ")], ["/", "search, or go to a step"],
  ["f", "fork from this step"], ["r", "revert to this step"], ["s", "say something"], ["a", "apply the run"], ["u U", "undo the last prompt, or redo it"],
  ["p", "pause or resume"], ["t", "light or dark"], ["?", "this list"],
];

export const showKeys = () => open(() => h(Dialog, { title: "Keys", verb: "Close" }, factsOf(HELP)));

export function switchTheme() {
  const { dataset } = document.documentElement, dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

let queue = Promise.resolve();

/** Keys act in the order of their pressing, each on the step that the last one led to. */
const inTurn = (work) => () => (queue = queue.then(work).catch((error) => toast(error.message, "bad")));
const move = (by, along) => inTurn(async () => select((await ask("neighbour", { run: state.run.id, commit: state.selected, by, along })).id));
const onStep = (action) => inTurn(async () => action(await ask("place", { run: state.run.id, commit: state.selected })));

function stepRuns(by) {
  const ids = [...document.querySelectorAll("#runs [data-run]")].map((one) => one.dataset.run);
  if (ids.length) choose(ids.at((ids.indexOf(state.run.id) + by) % ids.length));
}

function search() {
  go({ view: "Search" });
  document.getElementById("query").select();
}

const ALWAYS = { t: switchTheme, "?": showKeys };
const KEYS = {
  j: move(1, true), k: move(-1, true), "]": () => stepRuns(1), "[": () => stepRuns(-1), "/": search,
  f: onStep(act.fork), r: onStep(act.revert), s: () => act.say(state.run), a: () => open(Apply, { run: state.run }),
  u: () => act.undo(state.run), U: () => act.redo(state.run),
  p: () => act.steer(state.run, state.run.status === "running" ? "pause" : "resume"),
  ...Object.fromEntries(Object.keys(VIEWS).map((view, at) => [at + 1, () => go({ view })])),
};
// Within a view, these scroll it.
const MOVES = {
  ArrowDown: move(1, false), ArrowUp: move(-1, false), PageDown: move(20, false), PageUp: move(-20, false),
  Home: move(-Number.MAX_SAFE_INTEGER, false), End: inTurn(() => select("")),
};

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || state.dialog) return;
  if (event.target.closest("select, input, textarea")) return void (event.key === "Escape" && document.getElementById("graph")?.focus());
  const action = ALWAYS[event.key] ?? (state.run && (KEYS[event.key] ?? (!event.target.closest("#panel") && MOVES[event.key])));
  if (!action) return;
  event.preventDefault();
  action();
}
