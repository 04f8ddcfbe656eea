// Two runs side by side.

import { diffsOf, isWide } from "../diff.js";
import { aside, briefOf, count, factsOf, h, statusOf } from "../dom.js";
import { waiting } from "../server.js";
import { set, state } from "../state.js";
import { useView } from "./parts.js";

/** The run to compare with: the one chosen for this run, or else its parent, or else a relative, or else any. */
function rivalOf(run, others) {
  const by = [(one) => one.id === state.rival, (one) => one.id === run.from?.run, (one) => one.start === run.start, () => true];
  return by.map((fits) => others.findLast(fits)).find(Boolean);
}

export function Compare({ run }) {
  const others = state.runs.filter((one) => one !== run), pair = [rivalOf(run, others), run];
  const answer = useView("compare", pair[0] && { left: pair[0].id, right: run.id }, pair.map((one) => [one?.head, one?.status])), found = answer.data;
  if (!pair[0]) return aside("Fork a step, and the two branches can be compared here.");
  if (!found) return waiting(answer);
  const options = others.map((one) => h("option", { key: one.id, value: one.id }, one.name));
  const names = [h("select", { "aria-label": "Compare with", value: pair[0].id, onchange: (event) => set({ rival: event.target.value }) }, options), h("b", run.name)];
  return [
    h("div.bar", h("h2", found.shared < 0 ? "These runs share no step" : `They part after step ${found.shared}`)),
    h("div.sides", found.sides.map((side, at) => h("div",
      h("div.title", names[at], statusOf(pair[at])),
      factsOf(side.facts.filter(([name]) => ["tokens", "cache", "result", "error"].includes(name))),
      h("div.steps", { tabindex: 0 }, side.more > 0 && aside(`After ${count(side.more, "more step")}:`),
        side.steps.map((one) => h("div.row", { key: one.id }, briefOf(one))), !side.steps.length && aside("No steps of its own."))))),
    h("h3", found.changes.length ? "How their files differ" : "Their files are the same"),
    diffsOf(found, { split: isWide() }),
  ];
}
