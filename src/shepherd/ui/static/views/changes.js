// A run's work as a whole.

import * as act from "../actions.js";
import { diffsOf, layoutChoice } from "../diff.js";
import { aside, button, count, factsOf, h } from "../dom.js";
import { useAnswer, waiting } from "../server.js";
import { useView } from "./parts.js";

export function Changes({ run }) {
  const answer = useView("changes", { run: run.id }, run.head), found = answer.data;
  const about = useAnswer("facts", Boolean(found) && { run: run.id }, [run.head, run.status]);
  if (!found) return waiting(answer);
  const total = found.changes.length + found.more;
  return [
    h("div.bar", h("h2", total ? `${run.name} changed ${count(total, "file")}` : `${run.name} has changed no file`),
      layoutChoice(), button("button", "Bisect", () => act.bisect(run)), button("button", "Unapply", () => act.unapply(run), Boolean(run.applied))),
    diffsOf(found, { at: found.head }),
    found.ignored > 0 && aside(`Left out: ${count(found.ignored, "Git-ignored file")}.`),
    about.data && factsOf(about.data.facts),
  ];
}
