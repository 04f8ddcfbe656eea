// Elements are described here and nowhere else. A string only ever becomes a text node, never markup.

import { createElement } from "./vendor/preact.js";

const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** Text with its control characters spelled out, as the command line shows them. */
export function clean(text) {
  return text.replaceAll("\r\n", "\n").replace(UNSAFE, (found) => {
    const code = found.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

const cleaned = (child) => (Array.isArray(child) ? child.map(cleaned) : typeof child === "string" ? clean(child) || null : child);

/** `h("button.primary#go", {onclick}, "Fork")`, or `h(Component, props)`. Children that are false or empty are left out. */
export function h(spec, ...children) {
  const props = children[0]?.constructor === Object ? children.shift() : {};
  if (typeof spec !== "string") return createElement(spec, props, ...cleaned(children));
  const [rest, id] = spec.split("#"), [tag, ...classes] = rest.split(".");
  return createElement(tag, { id, class: classes.filter(Boolean).join(" ") || undefined, ...props }, ...cleaned(children));
}

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const bytes = (size) => (size < 1000 ? `${size} B` : size < 1e6 ? `${(size / 1e3).toFixed(1)} kB` : `${(size / 1e6).toFixed(1)} MB`);
export const dateOf = (seconds) => new Date(seconds * 1000).toLocaleString();

export function ageOf(seconds) {
  const age = Date.now() / 1000 - seconds, [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, one]) => age >= one) ?? [];
  return h("time", { title: dateOf(seconds) }, unit ? `${Math.floor(age / size)} ${unit} ago` : "just now");
}

export const statusOf = (run) => h(`span.status.${run.status.replace(/\W/g, "")}`, run.status);
export const factsOf = (facts) => h("dl.facts", facts.map(([name, value]) => [h("dt", name), h("dd", value)]));
export const aside = (...text) => h("p.aside", text);

/** A path that loses its start, and not its end, where there is no room. */
export const tailOf = (spec, path) => h(`${spec}.tail`, { title: clean(path) }, h("bdi", { dir: "ltr" }, path));

/** A button that keeps its place and the focus while it cannot be used. */
export const button = (spec, text, onclick, usable = true, more = {}) =>
  h(spec, { type: "button", "aria-disabled": !usable, onclick: () => usable && onclick(), ...more }, text);

/** Buttons of which one is pressed. `options` maps each one's text to its value. */
export const choiceOf = (label, options, chosen, choose) =>
  h("div.choice", { role: "group", "aria-label": label }, Object.entries(options).map(([text, value]) =>
    h("button", { "aria-pressed": value === chosen, onclick: () => choose(value) }, text)));

/** For a list with one tab stop: these two keys click and focus the button before or after. */
export const arrows = (back, on) => (event) => {
  const next = { [back]: event.target.previousElementSibling, [on]: event.target.nextElementSibling }[event.key];
  if (next === undefined) return;
  event.preventDefault();
  event.stopPropagation();
  next?.focus();
  next?.click();
};

/** A step on one line. */
export function briefOf(step) {
  const kind = { $: "shell", model: "model", ask: "model", compact: "model", say: "say", start: "say" }[step.label] ?? "tool";
  return [
    h("span.number", step.step),
    h(`span.label.${kind}`, step.label),
    ["read", "write", "edit"].includes(step.label) ? tailOf("span.what.tool", step.title) : h(`span.what.${kind}`, step.title),
    step.trouble && h("span.tag.bad", step.trouble),
    step.files && tailOf("span.tag.files", step.files),
    step.outside.length > 0 && h("span.tag.warn", { title: step.outside.join(", ") }, "outside"),
    step.tokens && h("span.tokens", { title: step.tokens }, step.tokens.match(/\d+% cached/)?.[0]),
  ];
}
