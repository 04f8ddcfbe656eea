// The files as they were after a step, who wrote each line, and the steps that changed a path.

import { useMemo } from "../vendor/hooks.js";
import { Lines, codeOf, colours } from "../code.js";
import { imageOf } from "../diff.js";
import { aside, bytes, choiceOf, count, h } from "../dom.js";
import { useAnswer, waiting } from "../server.js";
import { go, state } from "../state.js";
import { stepLink, useView } from "./parts.js";

const link = (path, ...text) => h("button.link", { onclick: () => go({ path, mode: "" }) }, text);

function Text({ file, at, blamed }) {
  const blame = useAnswer("blame", blamed && at), spans = blamed && JSON.stringify(blame.asked) === JSON.stringify(at) && blame.data?.spans;
  const [rows, colour, starts] = useMemo(() => {
    const lines = file.text.replace(/\r?\n$/, "").split(/\r?\n/);
    return [lines, colours(at.path, lines), spans && new Map(spans.map((span) => [span.line, span]))];
  }, [file.text, at.path, spans]);
  const author = (span) => h("td.author", span &&
    h("button.link", { title: span.prompt, onclick: () => go({ commit: span.id, view: "Step" }) }, `${span.step} ${span.prompt}`));
  const draw = (_, line) => h(`tr.${starts && starts.has(line) ? "first" : ""}`, starts && author(starts.get(line)), h("td.no", line + 1), h("td.code", codeOf(colour(line))));
  return [
    blamed && !spans && waiting(blame.fresh ? blame : {}),
    h("div.file", h(Lines, { key: at.path, columns: starts ? ["author", "no", ""] : ["no", ""], rows, draw }),
      file.cut && aside(`This is the start of ${bytes(file.size)}. \`shepherd cat\` prints all of it.`)),
  ];
}

function History({ at }) {
  const answer = useAnswer("history", at);
  if (!answer.data) return waiting(answer);
  const { steps, more } = answer.data;
  return steps.length ? h("div.hits", steps.map((step) => stepLink(step)), more > 0 && aside(`And ${count(more, "earlier step")}.`)) : aside("No step up to this one changed it.");
}

function bodyOf(found, at) {
  if (state.mode === "history") return h(History, { key: at.path, at });
  if (found.kind === "missing") return aside("It does not exist at this step.");
  if (found.kind === "link") return h("p", "A link to ", h("code", found.text));
  if (found.image) return imageOf(found.image, at.path);
  if (found.text === null) return aside(`A binary file of ${bytes(found.size)}.`);
  if (found.kind === "file") return h(Text, { file: found, at, blamed: state.mode === "blame" });
  return h("ul.entries",
    found.entries.map(({ name, kind, size }) => h("li", { key: name }, link(at.path ? `${at.path}/${name}` : name, name, kind === "d" && "/"),
      h("span", kind === "f" ? bytes(size) : { l: "link", p: "FIFO" }[kind]))),
    (found.more > 0 || !found.entries.length) && h("li.aside", found.more ? `And ${found.more} more.` : "It is empty."));
}

export function Files() {
  const answer = useView("browse", { ref: state.selected, path: state.path }), { data: found, asked: at } = answer;
  if (!found) return waiting(answer);
  const names = at.path.split("/").filter(Boolean), isText = found.kind === "file" && found.text !== null;
  return [
    h("div.bar", h("h2", `Files after step ${found.step}`),
      at.path && choiceOf("What to show", { Content: "", ...(isText && { Blame: "blame" }), History: "history" }, state.mode, (mode) => go({ mode }))),
    h("p.crumbs", link("", "root"), names.map((name, depth) => [" / ", link(names.slice(0, depth + 1).join("/"), name)])),
    bodyOf(found, at),
  ];
}
