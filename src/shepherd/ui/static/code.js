// Lines of code: their colours, their changed words, and drawing only those that come into sight.

import { useEffect, useMemo, useRef, useState } from "./vendor/hooks.js";
import { h } from "./dom.js";

const BLOCK = 100, LINE = 19.2, LONGEST = 2000, WHOLE = 60_000, MOST_WORDS = 200;
const LANGUAGES = { h: "c", cc: "cpp", hpp: "cpp", rs: "rust", mjs: "js", cjs: "js", pyi: "py", zsh: "bash", htm: "html", vue: "html", cfg: "ini", scss: "css" };

function grammarOf(path) {
  const ending = path.toLowerCase().split(/[./]/).pop(), grammar = globalThis.Prism?.languages[Object.hasOwn(LANGUAGES, ending) ? LANGUAGES[ending] : ending];
  return grammar?.constructor === Object ? grammar : null;
}

/** Each line as `[kind, text]` pieces. Prism only finds the tokens: it writes no markup. */
function tokenized(grammar, lines) {
  if (!grammar) return lines.map((line) => [["", line]]);
  const found = [[]];
  const add = (token, kind) => {
    if (Array.isArray(token)) return token.forEach((one) => add(one, kind));
    if (typeof token !== "string") return add(token.content, [token.alias ?? [], token.type].flat().map((name) => `t-${name}`).join(" "));
    token.split("\n").forEach((text, at) => (at ? found.push([[kind, text]]) : found.at(-1).push([kind, text])));
  };
  add(Prism.tokenize(lines.map((line) => (line.length > LONGEST ? "" : line)).join("\n"), grammar), "");
  return lines.map((line, at) => (line.length > LONGEST ? [["", line]] : found[at]));
}

/** A function that gives the pieces of one of `lines`. A long text is coloured a block at a time, when it is wanted. */
export function colours(path, lines) {
  const size = lines.reduce((sum, line) => sum + line.length, 0) <= WHOLE ? lines.length : BLOCK, blocks = [];
  return (at) => {
    const block = Math.floor(at / size);
    return (blocks[block] ??= tokenized(grammarOf(path), lines.slice(block * size, (block + 1) * size)))[at % size];
  };
}

/** The `[start, end]` spans of `text` whose words `other` lacks. None if the two have little in common. */
export function changedWords(text, other) {
  const [ours, theirs] = [text, other].map((one) => one.slice(0, LONGEST).match(/[\p{L}\p{N}_]+|\s+|[^]/gu) ?? []);
  if (Math.max(ours.length, theirs.length) > MOST_WORDS || Math.max(text.length, other.length) > LONGEST) return [];
  const common = Array.from({ length: ours.length + 1 }, () => new Uint16Array(theirs.length + 1));
  for (let i = ours.length - 1; i >= 0; i--) {
    for (let j = theirs.length - 1; j >= 0; j--) common[i][j] = ours[i] === theirs[j] ? common[i + 1][j + 1] + ours[i].length : Math.max(common[i + 1][j], common[i][j + 1]);
  }
  if (common[0][0] < 0.3 * Math.max(text.length, other.length)) return [];
  const spans = [];
  for (let i = 0, j = 0, at = 0; i < ours.length; ) {
    if (ours[i] === theirs[j]) [at, i, j] = [at + ours[i].length, i + 1, j + 1];
    else if (j < theirs.length && common[i][j + 1] > common[i + 1][j]) j++;
    else spans.push([spans.at(-1)?.[1] === at ? spans.pop()[0] : at, (at += ours[i++].length)]);
  }
  return spans;
}

/** One line's pieces, with its `spans` marked. */
export function codeOf(pieces, spans = []) {
  let end = 0;
  return pieces.map(([kind, text]) => {
    const start = end, inside = (edge) => edge > start && edge < end;
    end += text.length;
    const edges = [start, ...spans.flat().filter(inside), end];
    const parts = edges.slice(1).map((to, at) => {
      const from = edges[at], part = text.slice(from - start, to - start);
      return part && spans.some(([first, last]) => first <= from && to <= last) ? h("mark", part) : part;
    });
    return kind ? h("span", { class: kind }, parts) : parts;
  });
}

const TERMINAL = ["dim", "red", "green", "amber", "blue", "violet", "teal"], MOST_CODES = 5000;

/** A program's output in the colours that it asked a terminal for. No code can hide text, and all others stay spelled out. */
export function inColour(text) {
  const [first, ...rest] = text.split(/\x1b\[([\d;]*)m(?:\x1b\[K)?/), pieces = [first];
  if (rest.length > 2 * MOST_CODES) return first + rest.filter((_, at) => at % 2).join("");
  for (let at = 0, colour; at < rest.length; at += 2) {
    for (const code of rest[at].replace(/\b([34]8);(5;\d+|2;\d+;\d+;\d+)/g, "$1").split(";").map(Number)) {
      if (code === 0 || /^[39]\d$/.test(code)) colour = code ? TERMINAL[code % 10] : undefined;
    }
    pieces.push(colour ? h("span", { style: { color: `var(--${colour})` } }, rest[at + 1]) : rest[at + 1]);
  }
  return pieces;
}

function Block({ rows, start, draw, columns }) {
  const body = useRef(), [seen, setSeen] = useState(start === 0);
  useEffect(() => {
    if (seen) return;
    const observer = new IntersectionObserver((entries) => entries.some((one) => one.isIntersecting) && setSeen(true), { rootMargin: "600px", scrollMargin: "600px" });
    observer.observe(body.current);
    return () => observer.disconnect();
  }, [seen]);
  const some = rows.slice(start, start + BLOCK);
  return h("tbody", { ref: body }, seen ? some.map((row, at) => draw(row, start + at)) : h("tr", h("td", { colspan: columns, style: { height: `${some.length * LINE}px` } })));
}

/** A table of `rows`, each drawn by `draw(row, index)` once it is near the window. It is drawn again only when `rows` is another array. */
export function Lines({ columns, rows, draw, head }) {
  return useMemo(() => h("table.lines", h("colgroup", columns.map((kind) => h(`col.${kind}`))), head,
    Array.from({ length: Math.ceil(rows.length / BLOCK) }, (_, block) => h(Block, { rows, start: block * BLOCK, draw, columns: columns.length }))), [rows]);
}
