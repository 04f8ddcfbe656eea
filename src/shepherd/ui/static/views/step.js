// One step: what it did, what it changed, and the servers that ran after it.

import { useState } from "../vendor/hooks.js";
import * as act from "../actions.js";
import { inColour } from "../code.js";
import { diffsOf, imageOf, layoutChoice } from "../diff.js";
import { aside, button, count, dateOf, factsOf, h } from "../dom.js";
import { ask, useAnswer, waiting } from "../server.js";
import { refresh, state } from "../state.js";
import { useView } from "./parts.js";

const PROSE = ["reply", "note", "instruction", "prompt"];
const OUTPUT = /^(the end of )?std(out|err)|^result of |^tool result/;
const textOf = ([title, text, images = []]) => [
  h("h3", title),
  h(`pre.${PROSE.includes(title) ? "prose" : ""}`, { tabindex: 0 }, OUTPUT.test(title) ? inColour(text) : text),
  images.length > 0 && h("div.pictures", images.map((id) =>
    h("a", { key: id, href: `image/${id}`, target: "_blank", title: `image ${id.slice(0, 8)}` }, imageOf(id, `${title}: image ${id.slice(0, 8)}`)))),
];

function Port({ step, port }) {
  const [{ busy, url, error }, setProgress] = useState({});
  const start = async () => {
    setProgress({ busy: true });
    setProgress(await ask("preview", { run: step.run, ref: step.id, port }).catch((error) => ({ error })));
  };
  const stop = async () => {
    await ask("unpreview", { ref: step.id });
    setProgress({});
    await refresh();
  };
  if (url) return h("div.port", h("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, `Open port ${port} as it was at step ${step.step}`), button("button", "Close it", stop));
  return h("div.port", button("button", busy ? "Starting…" : `Serve port ${port} from this step`, start, !busy), error && waiting({ error }));
}

const serversOf = (step) => [
  step.processes.length > 0 && [h("h3", "Background processes"), h("ul.entries", step.processes.map(({ pid, command, ports }) =>
    h("li.process", { key: `${step.id}/${pid}` }, h("code", command), ports.map((port) => h(Port, { key: port, step, port })))))],
  step.logs.map(textOf),
];

export function Step({ run }) {
  const heads = state.runs.filter((one) => one.start === run.start && !(one === run && !state.commit)).map((one) => one.head);
  const answer = useView("step", { ref: state.selected }), place = useView("place", { run: run.id, commit: state.selected }, heads);
  const { id, run: owner } = place.data ?? {}, results = useAnswer("results", answer.data?.awaits && id === answer.data.id && { run: owner, ref: id }, heads);
  if (!answer.data || place.error) return waiting(answer.data ? place : answer);
  const ours = place.data?.id === answer.data.id ? place.data : { run: run.id, reverts: [] }, step = { ...answer.data, run: ours.run };
  const titled = ["$", "model", "say", "start"].includes(step.label);
  const effect = ["effect", `${step.label} ${step.sections.length ? step.title.split("\n")[0].slice(0, 120) : step.title}`];
  // The results that a model call sent are those of an earlier step's tools, so they come after its own.
  const { true: earlier = [], false: own = [] } = Object.groupBy(step.sections, ([title]) => title === "tool result");
  return [
    h("div.bar",
      h("h2", `Step ${step.step}`, h("code", { title: step.id }, step.id.slice(0, 8))),
      ours.reverts.map(({ id, name, back }) => button("button", back ? `Bring ${name} back to here` : `Revert ${name} to here`, () => act.revert({ ...step, run: id }))),
      button("button.primary", "Fork from here", () => act.fork(step), true, { "aria-keyshortcuts": "f" })),
    factsOf([...(titled ? [] : [effect]), ...step.facts, ["time", dateOf(step.time)]]),
    own.map(textOf),
    results.asked?.ref === step.id && results.data?.sections.map(textOf),
    step.changes.length > 0 && h("div", { key: step.id },
      h("div.bar", h("h3", `${count(step.changes.length + step.more, "file")} changed`), layoutChoice()), diffsOf(step, { at: step.id })),
    step.git > 0 && aside(`It changed ${count(step.git, "file")} in .git.`),
    earlier.map(([title, ...rest]) => textOf([`${title} that it was given`, ...rest])),
    serversOf(step),
  ];
}
