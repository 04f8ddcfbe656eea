// Unified diffs as tables, in one column or two.

import { useMemo, useState } from "./vendor/hooks.js";
import { Lines, changedWords, codeOf, colours } from "./code.js";
import { aside, choiceOf, count, h } from "./dom.js";
import { go, set, state } from "./state.js";

const OPEN_LINES = 3000; // Files start folded once a view has drawn about this many lines.
const MOST_PAIRS = 400;

/** Whether there is room for two columns. */
export const isWide = () => innerWidth > 700;

/** Each line of a diff after its header, with its numbers on either side. */
function parse(diff) {
  const lines = [];
  let before, after;
  for (const line of diff.replace(/\n$/, "").split("\n")) {
    const hunk = line.match(/^@@ -(\d+)\S* \+(\d+)/), crlf = line.endsWith("\r"), text = line.slice(1, crlf ? -1 : undefined);
    if (hunk) [before, after] = [Number(hunk[1]), Number(hunk[2])];
    if (line.startsWith("diff ")) before = undefined;
    if (hunk || line.startsWith("\\") || (before === undefined && /^(Binary|(old|new) mode)/.test(line))) lines.push({ kind: "meta", text: line });
    else if (before === undefined) continue;
    else if (line[0] === "-") lines.push({ kind: "minus", before: before++, text, crlf });
    else if (line[0] === "+") lines.push({ kind: "plus", after: after++, text, crlf });
    else lines.push({ kind: "same", before: before++, after: after++, text, crlf });
  }
  return lines;
}

/** Make each removed line and the line that took its place each other's `twin`: in a short stretch, the next that is most alike. */
function matchUp(left, right) {
  const words = (line) => line.text.match(/\w+/g) ?? [], inOrder = left.length === right.length || left.length * right.length > MOST_PAIRS;
  let from = 0;
  left.forEach((line, at) => {
    if (!inOrder) {
      const ours = new Set(words(line)), shared = right.slice(from).map((other) => words(other).filter((word) => ours.has(word)).length);
      if (!shared.some(Boolean)) return;
      at = from + shared.indexOf(Math.max(...shared));
      from = at + 1;
    }
    if (right[at]) [line.twin, right[at].twin] = [right[at], line];
  });
}

/** Rows of a left line and a right one. */
function paired(lines) {
  const rows = [];
  for (let at = 0; at < lines.length; ) {
    const take = (fits) => {
      const from = at;
      while (at < lines.length && fits(lines[at])) at++;
      return lines.slice(from, at);
    };
    const of = (kind) => (line) => line.kind === kind;
    const left = take(of("minus")), unended = take((line) => line.kind === "meta" && line.text.startsWith("\\")), right = take(of("plus"));
    matchUp(left, right);
    for (let n = 0; n < Math.max(left.length, right.length); n++) rows.push([left[n], right[n]]);
    for (const line of [...unended, ...take(of("same")), ...take(of("meta"))]) rows.push([line, line]);
  }
  return rows;
}

function read({ path, diff }) {
  const lines = parse(diff), pairs = paired(lines);
  for (const side of ["before", "after"]) {
    const some = lines.filter((line) => line[side] !== undefined), colour = colours(path, some.map((line) => line.text));
    some.forEach((line, at) => (line.pieces = () => colour(at)));
  }
  const total = (kind) => lines.filter((line) => line.kind === kind).length;
  return { lines, pairs, added: total("plus"), removed: total("minus"), mixed: [true, false].every((crlf) => lines.some((line) => line.crlf === crlf)) };
}

function tableOf({ lines, pairs, mixed }, split, sides) {
  const code = (line) => [
    codeOf(line.pieces(), line.twin && changedWords(line.text, line.twin.text)),
    mixed && line.kind !== "same" && (line.crlf || line.twin?.crlf) && h("span.eol", line.crlf ? "CRLF" : "LF"),
  ];
  const cells = (line, ...numbers) => [numbers.map((side) => h(`td.no.${line?.kind ?? ""}`, line?.[side])), h(`td.code.${line?.kind ?? "none"}`, line && code(line))];
  const columns = split ? ["no", "", "no", ""] : ["no", "no", ""], meta = (line) => h("tr", h("td.meta", { colspan: columns.length }, line.text));
  const head = sides && h("thead", h("tr", (split ? sides : [`− ${sides[0]}, + ${sides[1]}`]).map((name) => h("th", { colspan: split ? 2 : 3 }, name))));
  const draw = split
    ? ([left, right]) => (left?.kind === "meta" ? meta(left) : h("tr", cells(left, "before"), cells(right, "after")))
    : (line) => (line.kind === "meta" ? meta(line) : h("tr", cells(line, "before", "after")));
  return h(Lines, { columns, rows: split ? pairs : lines, draw, head });
}

export const imageOf = (id, alt) => h("img.picture", { src: `image/${id}`, alt });

/** One file. With `at`, a commit, it links to the file as it was then. `sides` name the two columns. */
export function Diff({ change, split, sides, at, folded = false }) {
  const [open, setOpen] = useState(!folded), found = useMemo(() => read(change), [change.diff]), { path, images } = change;
  return h("details.file", { open },
    h("summary", { onclick: (event) => (event.preventDefault(), setOpen(!open)) }, h("span.path", path), h("span.tag", change.kind),
      !change.cut && !sides && [h("span.added", `+${found.added}`), h("span.removed", `−${found.removed}`)]),
    open && [
      images ? h("div.sides", images.map((id, side) => h("div", id && imageOf(id, `${path}, ${side ? "after" : "before"}`)))) : tableOf(found, split, sides),
      change.cut && aside("This diff is too long to show whole. `shepherd diff` prints all of it."),
      at && change.kind !== "deleted" && h("div.links", [["File", ""], ["Blame", "blame"], ["History", "history"]].map(([text, mode]) =>
        h("button.link", { onclick: () => go({ view: "Files", commit: at, path, mode }) }, text))),
    ]);
}

export const layoutChoice = () =>
  choiceOf("Layout of diffs", { Unified: false, "Side by side": true }, state.split, (split) => set({ split: (localStorage.split = split) }));

/** `{changes, more}`, as the server gives them. */
export function diffsOf({ changes, more }, { at, split = state.split }) {
  let shown = 0;
  return [
    changes.map((change) => {
      const folded = shown > OPEN_LINES;
      shown += Math.min(change.diff.length / 40, 100);
      return h(Diff, { key: change.path, change, split, at, folded });
    }),
    more > 0 && aside(`And ${count(more, "more file")}. \`shepherd diff\` prints them all.`),
  ];
}
