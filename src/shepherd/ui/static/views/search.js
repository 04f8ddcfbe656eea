// Finding steps by their commands, output and paths, or by their number.

import { useEffect, useState } from "../vendor/hooks.js";
import { count, h } from "../dom.js";
import { ask, waiting } from "../server.js";
import { go, set, state, toast } from "../state.js";
import { stepLink, useView } from "./parts.js";

const PAUSE = 150;

export function Search({ run }) {
  const [text, setText] = useState(state.query), wanted = state.query.trim(), number = text.trim().match(/^[#@]?(\d{1,15})$/)?.[1];
  useEffect(() => {
    const timer = setTimeout(() => set({ query: text }), PAUSE);
    return () => clearTimeout(timer);
  }, [text]);
  useEffect(() => setText(state.query), [state.moves]);

  const answer = useView("search", Boolean(wanted) && { run: run.id, text: wanted }, run.head);
  const answered = answer.asked?.text === wanted, found = answered && answer.data;

  const onsubmit = (event) => {
    event.preventDefault();
    if (!number) return set({ query: text });
    ask("step", { ref: `${run.id}@${number}` }).then(({ id }) => go({ commit: id, view: "Step" }), (error) => toast(error.message, "bad"));
  };
  const hit = (step) => stepLink(step, h("span.snippet", h("i", step.where), step.snippet[0], h("mark", step.snippet[1]), step.snippet[2]));
  return [
    h("form.bar", { role: "search", onsubmit },
      h("input#query", { type: "search", value: text, "aria-label": "Search the steps", placeholder: "A command, some output, a path or a step's number", oninput: (event) => setText(event.target.value) }),
      number && h("button", `Go to step ${number}`)),
    wanted && (!found ? waiting(answered ? answer : {}) : [
      h("h2#found", found.more ? `The latest ${count(found.hits.length, "step")} that match` : `${count(found.hits.length, "step")} found`),
      found.hits.length > 0 && h("div.hits", found.hits.map(hit)),
    ]),
  ];
}
