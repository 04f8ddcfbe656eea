// The chosen run: what it is, what it has used, and its verbs.

import * as act from "./actions.js";
import { Apply } from "./apply.js";
import { open } from "./dialog.js";
import { button, h, number, statusOf } from "./dom.js";
import { useAnswer } from "./server.js";
import { state } from "./state.js";

function Usage({ run }) {
  const { data } = useAnswer("facts", state.settled && { run: run.id }, [run.head, run.status]);
  if (!data) return h("dl#usage");
  const fact = Object.fromEntries(data.facts), { input_tokens: read, output_tokens: written, reuse, cost } = data.usage;
  const stat = (name, value, more) => h("div", h("dt", name), h("dd", value ?? "unknown", more));
  return h("dl#usage",
    fact.model && stat("model", fact.model),
    read === null ? stat("tokens and cost", "not reported") : read > 0 && [
      stat("tokens in", number(read)),
      stat("from the cache", reuse === null ? null : `${Math.floor(reuse * 100)}%`, reuse !== null && h("meter", { value: reuse, "aria-label": "Cache reuse" })),
      stat("tokens out", written === null ? null : number(written)),
      stat("cost", cost === null ? null : `$${cost.toFixed(cost < 1 ? 4 : 2)}`),
    ],
    ["backend", "restored", "outside", "error"].map((name) => fact[name] && h(`div.${name}`, h("dt", name), h("dd", { title: fact[name] }, fact[name]))));
}

/** Each verb has a place of its own, so the second half of a double click never lands on another. */
export function Header({ run }) {
  const steering = (text, verb) => button("button", text, () => act.steer(run, verb), act.can(run, verb));
  return h("header",
    h("div.title", h("h1#name", run.name), h("span#status", statusOf(run)),
      run.applied && h("span.tag.files#applied", run.applied), h("span#origin", run.origin)),
    h("div#actions",
      (run.task || run.agent) && h("div.choice", steering("Resume", "resume"), steering("Pause", "pause"), steering("Stop", "stop")),
      button("button", "Say", () => act.say(run)),
      h("div.choice", button("button", "Undo", () => act.undo(run)), button("button", "Redo", () => act.redo(run), run.undone)),
      button("button", "Sync", () => act.sync(run)),
      button("button.primary", "Apply", () => open(Apply, { run }))),
    h(Usage, { key: run.id, run }));
}

/** The line under the graph. It is always there, so the graph keeps its height. */
export function Doing({ run }) {
  const pending = state.pending[run.id] ?? [], running = run.status === "running";
  const before = pending.includes("stop") ? "Stopping: " : pending.includes("pause") ? "Pausing once this ends: " : "";
  const next = run.error?.hint || (run.agent && run.status !== "finished" && `Continue it in a terminal: shepherd resume ${run.name}`);
  return h(`div.${running ? "busy" : ""}#doing`, running ? before + (run.doing || "Running") : [`At step ${run.step}`, next && `. ${next}`]);
}
