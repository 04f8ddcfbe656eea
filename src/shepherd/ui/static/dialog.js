// Modal forms.

import { useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
import { h } from "./dom.js";
import { set, state } from "./state.js";

let opened = 0;

export const open = (component, props = {}) => set({ dialog: { component, props: { ...props, key: ++opened } } });

/** `submit(values)` may throw: the error then shows in the form, and what was typed stays. `working` shows until it is done. */
export function Dialog({ title, verb, submit, working, usable = true, wide, children }) {
  const box = useRef(), sent = useRef(false), mine = useRef(state.dialog).current, [{ busy, error }, setProgress] = useState({});
  useLayoutEffect(() => {
    box.current.showModal();
    (box.current.querySelector("textarea, input[type=text]") ?? box.current.querySelector(".primary")).focus();
  }, []);
  const close = () => {
    if (state.dialog !== mine) return;
    box.current.close(); // This gives the focus back.
    set({ dialog: null });
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (sent.current || !usable) return;
    setProgress({ busy: (sent.current = true) });
    try {
      await submit?.(Object.fromEntries(new FormData(event.target)));
      close();
    } catch (failure) {
      if (state.dialog !== mine) throw failure;
      setProgress({ busy: (sent.current = false), error: failure.message });
    }
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && event.target.matches("textarea") && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      event.currentTarget.requestSubmit();
    }
  };
  return h(`dialog.${wide ? "wide" : ""}`, { ref: box, "aria-label": title, oncancel: close, onclose: close },
    h("form", { onsubmit, onkeydown }, h("h2", title), children,
      error && h("p.error", { role: "alert" }, error),
      h("div.buttons", busy && working && h("span.busy", working),
        submit && h("button", { type: "button", onclick: close }, busy ? "Hide" : "Cancel"),
        h("button.primary", { "aria-disabled": Boolean(busy) || !usable }, verb))));
}

export const checkbox = (name, text, defaultChecked = false) => h("label.check", h("input", { type: "checkbox", name, defaultChecked }), text);
