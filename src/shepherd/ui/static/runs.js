// The list of runs.

import { useState } from "./vendor/hooks.js";
import { ageOf, arrows, h, statusOf, tailOf } from "./dom.js";
import { showKeys, switchTheme } from "./keys.js";
import { choose, state } from "./state.js";

/** Newest family first, and each fork under its parent. */
function inOrder(runs) {
  const ids = new Set(runs.map((run) => run.id)), children = Map.groupBy(runs, (run) => (ids.has(run.from?.run) ? run.from.run : null));
  const under = (run, depth) => [{ run, depth }, ...(children.get(run.id) ?? []).flatMap((child) => under(child, depth + 1))];
  return (children.get(null) ?? []).toReversed().flatMap((run) => under(run, 0));
}

const tagsOf = (run) => Object.entries(run.tags).map(([key, value]) => `${key}=${value}`).join(" ");

function matches(run, filter) {
  const text = [run.name, run.prompt, run.status, run.model, run.applied, tagsOf(run)].filter(Boolean).join("\n").toLowerCase();
  return filter.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

export function Runs() {
  const [filter, setFilter] = useState(""), [unfolded, setUnfolded] = useState(false), current = state.run;
  const listed = inOrder((state.runs ?? []).filter((run) => matches(run, filter)));
  const stop = listed.some(({ run }) => run === current) ? current : listed[0]?.run;
  const item = ({ run, depth }) => {
    const onclick = (event) => {
      choose(run.id);
      if (event.detail) setUnfolded(false); // Not while arrow keys go through the list.
    };
    return h(`button.depth${Math.min(depth, 3)}`, { key: run.id, "data-run": run.id, "aria-current": run === current, tabindex: run === stop ? 0 : -1, onclick },
      h("b", run.name, run.applied && h("span.tag.files", run.applied)),
      run.prompt && h("span.asked", run.prompt),
      tagsOf(run) && h("span.asked", tagsOf(run)),
      h("span", statusOf(run), ` · step ${run.step} · `, ageOf(run.time)));
  };
  return h(`aside.${unfolded || !current ? "unfolded" : ""}`,
    h("div.brand", h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }), h("div", h("b", "Shepherd"), tailOf("span.root", state.root)),
      h("button#unfold", { "aria-expanded": unfolded, onclick: () => setUnfolded(!unfolded) }, "Runs")),
    h("input#filter", { type: "search", placeholder: "Filter runs", "aria-label": "Filter runs", oninput: (event) => setFilter(event.target.value) }),
    h("nav#runs", { "aria-label": "Runs", onkeydown: arrows("ArrowUp", "ArrowDown") }, listed.map(item), filter && !listed.length && h("p.aside", "No run matches.")),
    h("div.foot",
      h("button.quiet", { "aria-keyshortcuts": "t", onclick: switchTheme }, "Theme"),
      h("button.quiet", { "aria-keyshortcuts": "?", onclick: showKeys }, "Keys")));
}
