// Applying a run: the files that would really be written, and then exactly those.

import { useState } from "./vendor/hooks.js";
import { done } from "./actions.js";
import { Dialog } from "./dialog.js";
import { Diff, isWide } from "./diff.js";
import { aside, count, h } from "./dom.js";
import { ask, useAnswer, waiting } from "./server.js";
import { state } from "./state.js";

const marked = ({ path, beside }) => ({ path, kind: beside ? "kept, with the run's beside it as ~theirs" : "conflict" });

/** `run` is as it was when the dialog opened, and its head is the one that is applied. */
export function Apply({ run }) {
  const [head, setHead] = useState(run.head), [tries, setTries] = useState(0), [skipped, setSkipped] = useState(new Set()), [markers, setMarkers] = useState(false);
  const answer = useAnswer("plan", { run: run.id, head }, tries), plan = answer.fresh && answer.data;
  const now = state.runs.find((one) => one.id === run.id) ?? run, { files = [], conflicts = [] } = plan || {};
  const listed = [...files, ...(markers ? conflicts.map(marked) : [])], chosen = listed.filter((one) => !skipped.has(one.path));
  const whole = chosen.length === files.length + conflicts.length;

  const submit = async () => {
    const paths = whole ? [] : chosen.map((one) => one.path);
    const made = await ask("apply", { run: run.id, head, paths, markers, plan: plan.id }).catch((error) => {
      setTries(tries + 1);
      throw error;
    });
    await done(made, `Applied: ${count(made.files, "file")} changed.`);
  };
  const toggle = (path) => setSkipped(new Set(skipped.has(path) ? [...skipped].filter((one) => one !== path) : [...skipped, path]));
  const item = ({ path, kind }) => h("li", { key: path },
    h("label.check", h("input", { type: "checkbox", checked: !skipped.has(path), onchange: () => toggle(path) }), h("code", path)), h("span", kind));
  const all = h("input", { type: "checkbox", checked: chosen.length === listed.length, onchange: (event) => setSkipped(new Set(event.target.checked ? [] : listed.map((one) => one.path))) });

  return h(Dialog, { title: `Apply ${run.name}?`, verb: whole || !plan ? "Apply" : `Apply ${count(chosen.length, "file")}`, submit, usable: chosen.length > 0, wide: conflicts.length > 0 },
    !plan ? waiting(answer.fresh ? answer : {}) : [
      h("p", `This brings its work up to step ${plan.step} into `, h("code", state.root), ". Unapply takes it back."),
      plan.warning && h("p.notice", plan.warning),
      listed.length > 1 && h("label.check", all, `All ${count(listed.length, "file")}`),
      listed.length > 0 && h("ul.entries", listed.map(item)),
      !files.length && !conflicts.length && aside("There is nothing to write: your directory has all of it already."),
      conflicts.length > 0 && h("div.conflicts",
        h("p.error", { role: "alert" }, `The run conflicts with ${count(conflicts.length, "file")} of yours${markers ? "" : ", which this leaves alone"}.`),
        conflicts.map((one) => h(Diff, { key: one.path, change: { ...one, kind: one.reason }, split: isWide(), sides: ["Yours", "The run's"] })),
        h("label.check", h("input", { type: "checkbox", checked: markers, onchange: () => setMarkers(!markers) }), "Write both versions, between conflict markers")),
    ],
    now.head !== head && h("p.notice", `The run is now at step ${now.step}, which is not what this applies. `,
      h("button.link", { type: "button", onclick: () => setHead(now.head) }, "Show that step instead")));
}
