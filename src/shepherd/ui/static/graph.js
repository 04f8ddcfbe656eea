// The branching graph. Only the rows near the window exist, so a run of any length opens at once.

import { useLayoutEffect, useMemo, useRef, useState } from "./vendor/hooks.js";
import { briefOf, h } from "./dom.js";
import { useAnswer, waiting } from "./server.js";
import { select, state } from "./state.js";

const ROW = 28, LANE = 16, MOST_LANES = 12, MARGIN = 20;

/** The selected step is kept in sight, until the reader scrolls `away` from it. */
export function Graph({ run }) {
  const view = useRef(), ourTop = useRef(), [scrolled, setScrolled] = useState(null), { selected, moves } = state;
  const away = scrolled?.moves === moves ? scrolled : null, count = 2 * Math.ceil(innerHeight / ROW) + 2 * MARGIN;
  const family = state.runs.filter((one) => one.start === run.start).map((one) => [one.id, one.head]);
  const answer = useAnswer("rows", { run: run.id, count, start: away?.start ?? 0, around: away ? "" : selected }, family);
  const { data: page, asked } = answer;
  // While a new head is being read, the last one stays marked.
  const marked = page?.rows.find((row) => row.id === selected) ?? (!answer.fresh && page?.rows.find((row) => row.id === asked.around));
  const index = marked ? page.start + page.rows.indexOf(marked) : null;

  const reveal = () => {
    if (away || index === null) return;
    const { scrollTop, clientHeight } = view.current, top = index * ROW, near = Math.max(Math.min(scrollTop, top), top + 2 * ROW - clientHeight);
    view.current.scrollTop = Math.abs(near - scrollTop) > clientHeight ? top - clientHeight / 2 : near;
    ourTop.current = view.current.scrollTop;
  };
  useLayoutEffect(() => {
    reveal();
    addEventListener("resize", reveal);
    return () => removeEventListener("resize", reveal);
  }, [index, moves, page?.total, Boolean(away)]);

  const onscroll = () => {
    const { scrollTop, clientHeight } = view.current, top = index * ROW - scrollTop;
    if (scrollTop === ourTop.current) return;
    ourTop.current = null;
    const start = Math.max(Math.floor(scrollTop / ROW / MARGIN) - 1, 0) * MARGIN;
    if (index !== null && top >= 0 && top + 2 * ROW <= clientHeight + 1) setScrolled(null);
    else if (start !== away?.start) setScrolled({ moves, start });
  };

  const hasPrompts = Boolean(run.task || run.agent); // By hand, each step is its own.
  const starts = useAnswer("outline", state.settled && hasPrompts && { run: run.id }, run.head), prompts = starts.asked?.run === run.id ? starts.data?.prompts ?? [] : [];
  const openers = useMemo(() => new Set(prompts.map((one) => one.first)), [prompts]), current = marked?.mine && prompts.findLast((one) => one.first <= marked.step);
  const rowOf = (row, at) => {
    const about = { key: row.id, role: "option", "aria-selected": row === marked, "aria-posinset": page.start + at + 1, "aria-setsize": page.total };
    return h(`div.row.${row.mine ? "" : "other"}.${row.mine && openers.has(row.step) ? "opener" : ""}#step-${row.id}`, { ...about, ...choosing(row.id) },
      lines(row, Math.min(page.lanes, MOST_LANES)), briefOf(row),
      row.heads.map((head) => h(`span.head.lane${row.lane % 5}.${head.shelved ? "shelved" : ""}`, { title: head.shelved ? `${head.name} was here before a revert` : head.name },
        head.shelved ? (head.run === run.id ? "shelved" : `${head.name}, shelved`) : head.name)));
  };
  return [
    hasPrompts && h("div#prompt", current && [h("span", `Prompt ${prompts.indexOf(current) + 1} of ${prompts.length}`), h("b", current.text)]),
    answer.error && waiting(answer),
    h("div#graph", { ref: view, role: "listbox", tabindex: 0, "aria-label": "Steps", "aria-busy": !page, "aria-activedescendant": marked ? `step-${marked.id}` : undefined, onscroll },
      page && h("div#rows", { style: { height: `${(page.total + 1) * ROW}px`, paddingTop: `${page.start * ROW}px` } }, page.rows.map(rowOf))),
  ];
}

/** A mouse chooses as it goes down, since a live run may scroll the row away before it comes up. */
const choosing = (id) => ({
  onpointerdown: (event) => event.pointerType === "mouse" && select(id),
  onclick: (event) => event.pointerType !== "mouse" && select(id),
});

/** One row's slice of the lanes. Every lane to the left of a branch goes on past it. */
function lines(row, lanes) {
  const lane = Math.min(row.lane, lanes - 1), x = (number) => number * LANE + LANE / 2, middle = ROW / 2;
  const path = (number, d) => h(`path.lane${number % 5}`, { d });
  const above = row.opens ? `M${x(lane - 1)} -2 C${x(lane - 1)} ${middle} ${x(lane) - 6} ${middle} ${x(lane)} ${middle}` : `M${x(lane)} 0 V${middle}`;
  return h("svg", { width: lanes * LANE, height: ROW, "aria-hidden": true },
    Array.from({ length: lane }, (_, number) => path(number, `M${x(number)} 0 V${ROW}`)),
    row.step > 0 && path(row.lane, above),
    !row.ends && path(row.lane, `M${x(lane)} ${middle} V${ROW}`),
    h(`circle.lane${row.lane % 5}.${row.files || row.heads.length ? "full" : ""}`, { cx: x(lane), cy: middle, r: row.heads.length ? 4.5 : 3.2 }));
}
