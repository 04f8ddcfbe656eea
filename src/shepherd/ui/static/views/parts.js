// What the views share.

import { briefOf, h } from "../dom.js";
import { useAnswer } from "../server.js";
import { go, settle, state } from "../state.js";

/** The answer that a view is chiefly made from. */
export function useView(route, body, version) {
  const answer = useAnswer(route, body, version);
  if (answer.asked || !body) settle();
  return answer;
}

/** A step that opens when it is clicked. */
export const stepLink = (step, more) =>
  h("button.step", { key: step.id, "aria-current": step.id === state.selected, onclick: () => go({ commit: step.id, view: "Step" }) }, h("span.row", briefOf(step)), more);
