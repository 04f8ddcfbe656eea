"""List a run's background processes."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from shepherd.cli import output, running
from shepherd.runtime import internal
from shepherd.sandbox.checkpoint.images import why_no_memory, without_memory


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="default: the newest run")


def run(args: Namespace) -> None:
    ws = running.workspace(args)
    chosen = ws.get(args.run or running.newest(ws))
    found, store, head = chosen.processes(), internal.history(ws).store, chosen.head
    why, doomed = why_no_memory(store, head), without_memory(store, head)
    fates = internal.record(chosen).info.restored.each or []
    came_back = {fate["pid"]: fate for fate in fates if fate["how"] != "lost"}
    lost = [fate for fate in fates if fate["how"] == "lost"]
    described: list[dict[str, Any]] = [
        one._asdict() | {"restored": fate.get("how"), "why_restored": fate.get("why"), "why_no_memory": doomed.get(one.pid)}
        for one in found
        for fate in [came_back.get(one.pid, {})]
    ]
    output.result(args, {"processes": described, "why_no_memory": why, "lost": lost}, _table(described) if found else "")
    if args.json:
        return
    if not found:
        output.note(f"{output.clean(chosen.name)} has no background processes.")
    for pids, reason in _by_reason({one["pid"]: one["why_restored"] for one in described}):
        output.note(f"Restarted {pids}: {reason}.")
    for fate in lost:
        output.note(f"Lost `{output.line(fate['command'])}`: {output.line(fate['why'])}.", "yellow")
    for pids, reason in _by_reason(doomed):
        which = "them" if len(doomed) >= len(found) and len(set(doomed.values())) == 1 else pids
        output.note(f"A fork or a revert restarts {which}, without their memory: {reason}.", "yellow")


def _table(described: list[dict[str, Any]]) -> str:
    width = (columns := output.columns()) and max(columns - 42, 20)
    table = {
        "PID": [str(one["pid"]) for one in described],
        "PARENT": [str(one["parent"] or "-") for one in described],
        "PORTS": [",".join(map(str, one["ports"])) or "-" for one in described],
        "CAME BACK": [one["restored"] or "-" for one in described],
        "COMMAND": [output.line(" ".join(one["argv"]), width) for one in described],
    }
    if not any(one["restored"] for one in described):
        del table["CAME BACK"]
    return output.table(list(map(list, zip(*table.values(), strict=True))), list(table))


def _by_reason(reasons: Mapping[int, str | None]) -> Iterator[tuple[str, str]]:
    for reason in dict.fromkeys(filter(None, reasons.values())):
        yield ", ".join(str(pid) for pid, own in reasons.items() if own == reason), output.line(reason)
