"""Runs as text, for a model that is to judge them."""

import shepherd as sp

_LAST, _WIDTH = 20, 300  # Steps, and characters of each part of one.


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"


def _step(commit: sp.Commit) -> tuple[str, str]:
    effect, outcome = commit.effect, commit.outcome
    asked = f"asked: {effect.messages[-1].text}" if isinstance(effect, sp.ModelCall) else str(effect)
    match outcome:
        case sp.Reply():
            return asked, " ".join([outcome.text, *(f"{call.name}({call.arguments})" for call in outcome.tool_calls)])
        case sp.ShellResult():
            return asked, f"exit {outcome.exit_code} {outcome.stdout}{outcome.stderr}"
        case sp.Returned():
            return asked, repr(outcome.value)
    return asked, outcome.text if isinstance(outcome, sp.Content) else str(outcome)


def steps(run: sp.Run) -> str:
    """A line for each of the last steps, and how the run stands."""
    lines = []
    for commit in run.trace[1:][-_LAST:]:
        asked, answer = (cut(" ".join(part.split()), _WIDTH) for part in _step(commit))
        lines.append(f"{commit.step}. [{commit.task or 'by hand'}] {asked} -> {answer}")
    end = run.error.cause if run.error else repr(run.result) if run.status == "finished" else ""
    return "\n".join([*lines, f"{run.status} {cut(end, _WIDTH)}".strip()])
