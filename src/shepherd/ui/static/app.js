// The page as a whole. It is kept live by asking for the list of runs.

import { render } from "./vendor/preact.js";
import { useLayoutEffect, useRef } from "./vendor/hooks.js";
import { arrows, h } from "./dom.js";
import { Graph } from "./graph.js";
import { Doing, Header } from "./header.js";
import { onKey } from "./keys.js";
import { Runs } from "./runs.js";
import { go, onChange, readAddress, refresh, state, toast } from "./state.js";
import { VIEWS } from "./views/index.js";

const POLL = 350;

function Detail({ view }) {
  const panel = useRef(), { run, commit, path } = state;
  const subject = { Step: commit, Files: path }[view];
  useLayoutEffect(() => void (panel.current.scrollTop = 0), [view, run.id, subject]);
  const tab = (name) => h("button", { role: "tab", "aria-selected": name === view, tabindex: name === view ? 0 : -1, onclick: () => go({ view: name }) }, name);
  return h("section.detail", { "aria-label": "Details" },
    h("div#tabs", { role: "tablist", "aria-label": "Views", onkeydown: arrows("ArrowLeft", "ArrowRight") }, Object.keys(VIEWS).map(tab)),
    h("div#panel", { role: "tabpanel", tabindex: 0, "aria-label": view, "data-tab": view, ref: panel }, h(VIEWS[view], { key: run.id, run })));
}

function Main() {
  const { run, runs, runId } = state, view = Object.hasOwn(VIEWS, state.view) ? state.view : "Step";
  document.title = run ? `${run.name} · Shepherd` : "Shepherd";
  if (!runs) return null;
  if (!run && runId) return h("main#empty", h("h1", "There is no run ", h("code", runId)), h("p", "It may have been discarded. Choose one from the list."));
  if (!run) return h("main#empty", h("h1", "There are no runs here yet"), h("p", "Start one with ", h("code", 'shepherd run "PROMPT"'), ", and it will appear."));
  return h("main.run", { "data-tab": view },
    h(Header, { run }),
    h("section.trace", { "aria-label": "History" }, h(Graph, { run }), h(Doing, { run })),
    h(Detail, { view }));
}

const Page = () => [
  state.run && h("button.skip", { onclick: () => document.getElementById("graph").focus() }, "Skip to the steps"),
  h(Runs),
  h(Main),
  h("div#toast", { role: "status" }, state.toast &&
    h(`div.${state.toast.tone}`, h("span", state.toast.text), h("button.quiet", { onclick: () => toast(""), "aria-label": "Dismiss" }, "✕"))),
  state.dialog && h(state.dialog.component, state.dialog.props),
];

onChange(() => render(h(Page), document.body));
addEventListener("keydown", onKey);
addEventListener("unhandledrejection", (event) => toast(event.reason.message, "bad"));
addEventListener("hashchange", readAddress);
if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
readAddress();

for (let failed = false; ; ) {
  try {
    await refresh();
    if (failed) toast("");
    failed = false;
  } catch (error) {
    if (!failed) toast(error.message, "bad");
    failed = true;
  }
  await new Promise((wake) => setTimeout(wake, document.hidden || failed ? 6 * POLL : POLL));
}
