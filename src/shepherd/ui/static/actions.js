// What a person can do to a run. Whatever changes something that they have is confirmed first.

import { Dialog, checkbox, open } from "./dialog.js";
import { count, h } from "./dom.js";
import { ask } from "./server.js";
import { choose, go, refresh, select, set, state, toast } from "./state.js";

const form = (about, ...body) => open(() => h(Dialog, about, body));
const note = (label, required) => h("label", label, h("textarea", { name: "text", rows: 3, required }));
const resumeBox = (run) => run.task && checkbox("resume", "Resume the agent", true);

/** Say how a verb went. With `runId`, go to that run's head. */
export async function done(answer, text, runId) {
  await refresh();
  if (runId) choose(runId);
  toast(`${text} ${answer.warning ?? ""}`.trim(), answer.warning ? "warn" : "");
}

export function can(run, verb) {
  if (state.pending[run.id]?.includes(verb)) return false;
  if (verb === "resume") return run.status === "paused" || Boolean(run.task && !["running", "finished"].includes(run.status));
  return run.status === "running" || (verb === "stop" && run.status === "paused");
}

/** Resume, pause or stop. */
export async function steer(run, verb) {
  if (!can(run, verb)) return;
  const pend = (change) => set({ pending: { ...state.pending, [run.id]: change(state.pending[run.id] ?? []) } });
  pend((verbs) => [...verbs, verb]);
  if (verb === "resume") select("");
  try {
    await ask(verb, { run: run.id });
    await refresh();
  } finally {
    pend((verbs) => verbs.filter((one) => one !== verb));
  }
}

export function say(run) {
  const submit = async ({ text, resume }) => done(await ask("say", { run: run.id, text, resume: Boolean(resume) }), "Noted.", run.id);
  form({ title: `Say something to ${run.name}`, verb: "Say", submit }, note("It reads this before its next model call.", true), run.status !== "running" && resumeBox(run));
}

const ownerOf = (step) => state.runs.find((run) => run.id === step.run);

/** A `step` has its `id`, its number, and the `run` that it is of. */
export function fork(step) {
  const run = ownerOf(step);
  const submit = async ({ name, text = "", resume }) => {
    const made = await ask("fork", { run: run.id, ref: step.id, name, text, resume: Boolean(resume) });
    await done(made, `Forked as ${made.name}.`, made.run);
  };
  form({ title: `Fork ${run.name} after step ${step.step}`, verb: "Fork", submit },
    run.task && note("A note for the agent (optional)", false),
    h("label", "Name (optional)", h("input", { type: "text", name: "name", autocomplete: "off" })), resumeBox(run));
}

export function revert(step) {
  const run = ownerOf(step);
  const submit = async () => done(await ask("revert", { run: run.id, ref: step.id }), `${run.name} is at step ${step.step}.`, run.id);
  form({ title: `Revert ${run.name} to step ${step.step}?`, verb: "Revert", submit },
    h("p", "Its files, conversation and processes become as they were then. The steps that it leaves stay in the graph, so this can be undone."),
    run.compensates && h("p.notice", "It also calls the undo of each function call that it leaves. Going forward again does not repeat those calls."));
}

export function unapply(run) {
  const submit = async () => {
    const answer = await ask("unapply", { run: run.id });
    await done(answer, `Taken back: ${count(answer.files, "file")} changed.`);
  };
  form({ title: `Take back the last apply of ${run.name}?`, verb: "Unapply", submit }, h("p", "What you have changed since stays."));
}

const written = ({ changes }) => `${count(changes.length, "file")} changed in your directory.`;

export async function undo(run) {
  const { total, prompts: [last] } = await ask("prompts", { run: run.id, count: 1 });
  if (!last) return toast(`${run.name} has no prompt to undo.`);
  const submit = async ({ files_only }) => {
    const answer = await ask("undo", { run: run.id, prompt: total, before: last.before, files_only: Boolean(files_only) });
    await done(answer, `Undone: ${answer.prompts.join(" ").slice(0, 100)}\n${written(answer)}`, run.id);
  };
  form({ title: `Undo the last prompt of ${run.name}?`, verb: "Undo", submit },
    h("blockquote", last.text),
    h("p", "Its files, processes and conversation go back. If its changes were applied, they leave your directory too, and your own edits stay."),
    checkbox("files_only", "Only the files: keep the conversation"));
}

export function redo(run) {
  const submit = async () => {
    const answer = await ask("redo", { run: run.id });
    await done(answer, `Redone. ${written(answer)}`, run.id);
  };
  form({ title: `Take back the last undo of ${run.name}?`, verb: "Redo", submit }, h("p", "If the undo changed your directory, so does this."));
}

export function sync(run) {
  const submit = async ({ markers }) => {
    const answer = await ask("sync", { run: run.id, markers: Boolean(markers) });
    await done(answer, answer.files ? `Synced: ${count(answer.files, "file")} changed in the run.` : "The run has all your changes already.", run.id);
  };
  form({ title: `Bring your changes into ${run.name}?`, verb: "Sync", submit },
    h("p", "What you have changed since is merged into the run as a step, and the agent is told which files."),
    checkbox("markers", "Where they conflict, write markers for the agent to resolve"));
}

export function bisect(run) {
  const submit = async ({ command }) => {
    const found = await ask("bisect", { run: run.id, command });
    go({ runId: run.id, commit: found.id, view: "Step" });
    toast(`Step ${found.step} is the first after which the command fails.`, "warn");
  };
  form({ title: `Which step of ${run.name} broke it?`, verb: "Bisect", working: "Checking steps…", submit },
    h("label", "A command that fails now", h("input.mono", { type: "text", name: "command", required: true, autocomplete: "off", placeholder: "pytest -q" })),
    h("p", "It runs in throwaway forks, with each step's servers. Exit code 125 skips a step."));
}
