// A run's steps under the prompts that they came of, the latest first.

import { useState } from "../vendor/hooks.js";
import { diffsOf } from "../diff.js";
import { ageOf, aside, button, count, h } from "../dom.js";
import { useAnswer, waiting } from "../server.js";
import { stepLink, useView } from "./parts.js";

const PAGE = 50;

function Prompt({ prompt, latest }) {
  const [open, setOpen] = useState(latest), answer = useAnswer("span", open && { before: prompt.before, after: prompt.after }), found = answer.data;
  return h("details.prompt", { open },
    h("summary", { onclick: (event) => (event.preventDefault(), setOpen(!open)) }, h("b", prompt.text),
      h("span", `${count(prompt.steps, "step")} · ${count(prompt.files, "file")} · `, ageOf(prompt.time))),
    open && (!found ? waiting(answer) : h("div",
      h("div.hits", found.earlier > 0 && aside(`After ${count(found.earlier, "more step")}:`), found.steps.map((step) => stepLink(step))),
      diffsOf(found, { at: prompt.after }))));
}

export function Prompts({ run }) {
  const [wanted, setWanted] = useState(PAGE), answer = useView("prompts", { run: run.id, count: wanted }, run.head);
  if (!answer.data) return waiting(answer);
  const { prompts, total } = answer.data;
  return [
    h("div.bar", h("h2", count(total, "prompt"))),
    prompts.map((prompt, at) => h(Prompt, { key: `${total - at}/${prompt.before}`, prompt, latest: at === 0 })),
    total > prompts.length && button("button", "Earlier prompts", () => setWanted(wanted + PAGE)),
  ];
}
