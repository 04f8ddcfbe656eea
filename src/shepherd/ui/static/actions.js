// What a person can do to a run. Whatever changes something that they have is confirmed first.

import { ask, count, fill, h, toast } from "./dom.js";

/** A modal form. `submit(values)` may throw: the error then shows in the form, and what was typed stays. */
export function dialog(title, body, verb, submit) {
  const error = h("p.error", { role: "alert" }), go = h("button.primary", { autofocus: !body.some((one) => one?.querySelector?.("input, textarea")) }, verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    go.disabled = true;
    try {
      await submit?.(Object.fromEntries(new FormData(form)));
      box.close();
    } catch (failure) {
      fill(error, failure.message);
    }
    go.disabled = false;
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && event.target.matches("textarea") && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      go.click();
    }
  };
  const cancel = submit && h("button", { type: "button", onclick: () => box.close() }, "Cancel");
  const form = h("form", { onsubmit, onkeydown }, h("h2", title), body, error, h("div.buttons", cancel, go));
  const box = h("dialog", { "aria-label": title, onclose: () => box.remove() }, form);
  document.body.append(box);
  box.showModal();
}

const note = (label, required) => h("label", label, h("textarea", { name: "text", rows: 3, required, autofocus: true }));
const goOn = (run) => run.task && h("label.check", h("input", { type: "checkbox", name: "resume", checked: true }), "Resume the agent");

/** `owner()` is the run of the selected step, and `refresh(run)` reads the runs again and shows one. */
export function actions(state, owner, refresh) {
  const done = (answer, text, run) => {
    refresh(run);
    toast(`${text} ${answer.warning ?? ""}`.trim(), answer.warning ? "warn" : "");
  };
  const plainly = (route) => () => ask(route, { run: state.run.id }).then(() => refresh(), (error) => toast(error.message, "bad"));
  return {
    resume: plainly("resume"),
    pause: plainly("pause"),
    stop: plainly("stop"),
    say() {
      const { run } = state;
      dialog(`Say something to ${run.name}`, [note("It reads this before its next model call.", true), run.status !== "running" && goOn(run)], "Say",
        async ({ text, resume }) => done(await ask("say", { run: run.id, text, resume: Boolean(resume) }), "Noted.", run.id));
    },
    fork() {
      const run = owner(), { step } = state;
      const name = h("label", "Name (optional)", h("input", { name: "name", autocomplete: "off" }));
      dialog(`Fork ${run.name} after step ${step.step}`, [run.task && note("A note for the agent (optional)", false), name, goOn(run)], "Fork",
        async ({ name, text = "", resume }) => {
          const made = await ask("fork", { run: run.id, ref: step.id, name, text, resume: Boolean(resume) });
          done(made, `Forked as ${made.name}.`, made.run);
        });
    },
    revert() {
      const run = owner(), { step } = state;
      const text = "Its files, conversation and processes go back. The steps that it leaves stay in the graph, so this can be undone.";
      dialog(`Revert ${run.name} to step ${step.step}?`, [h("p", text)], "Revert",
        async () => done(await ask("revert", { run: run.id, ref: step.id }), `${run.name} is at step ${step.step}.`, run.id));
    },
    async apply() {
      const { run, root } = state, { changes, more } = await ask("changes", { run: run.id });
      if (!changes.length) return toast(`${run.name} has changed no file.`);
      const list = h("ul.entries", changes.map((one) => h("li", h("code", one.path), h("span", one.kind))), more > 0 && h("li", `And ${more} more.`));
      dialog(`Apply ${run.name}?`, [h("p", "This changes your own files, in ", h("code", root), ". Unapply takes it back."), list], "Apply", async () => {
        const { files } = await ask("apply", { run: run.id });
        done({}, files ? `Applied: ${count(files, "file")} changed.` : "Your directory has all of it already.");
      });
    },
    unapply() {
      const { run } = state;
      dialog(`Take back the last apply of ${run.name}?`, [h("p", "What you have changed since stays.")], "Unapply",
        async () => done({}, `Taken back: ${count((await ask("unapply", { run: run.id })).files, "file")} changed.`));
    },
  };
}
