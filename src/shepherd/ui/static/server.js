// Asking `shepherd ui`.

import { useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import { h } from "./dom.js";

export async function ask(route, body = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(route, request).catch(() => {
    throw new Error("`shepherd ui` does not answer. If it has ended, start it again for a new address.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(`${answer.cause}\n${answer.hint}`.trim());
  return answer;
}

/**
 * A route's answer, asked for again when `body` or `version` changes, and not at all while `body` is false.
 * It gives `{data, error, asked, fresh}`. The last answer stays until the next is in, and `asked` is the body that it answers.
 * One request is out at a time, so a run that outpaces the server still shows.
 */
export function useAnswer(route, body, version) {
  const [answer, setAnswer] = useState({}), line = useRef({}).current, key = JSON.stringify([body, version]);
  useLayoutEffect(() => {
    line.next = body && { body, key };
    (async () => {
      while (line.next && !line.busy) {
        const { body: asked, key } = line.next;
        [line.next, line.busy] = [null, true];
        setAnswer({ asked, key, ...(await ask(route, asked).then((data) => ({ data }), (error) => ({ error }))) });
        line.busy = false;
      }
    })();
  }, [key]);
  return { ...answer, fresh: answer.key === key };
}

/** What stands in for an answer that has no data. */
export const waiting = ({ error }) => (error ? h("p.error", { role: "alert" }, error.message) : h("p.aside.waiting", "Reading…"));
