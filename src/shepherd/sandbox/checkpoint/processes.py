"""A commit's record of its background processes, and how any backend starts them again from it.

The record is durable. It may name an image of their memory, which is a cache of the overlay backend's.
"""

from __future__ import annotations

import re
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from shepherd.sandbox.rootfs import host
from shepherd.trace.grants import Policy
from shepherd.trace.objects import Links, Sink, Source, encode_record, load_record

if TYPE_CHECKING:
    from shepherd.sandbox.base import Sandbox

_PATIENCE = 15.0  # Seconds for a restarted server to listen again.
_SUBSHELL = ["(subshell)"]
_PLACEHOLDER, _SHORTEST_SECRET = "${SHEPHERD_ENV:%s}", 6  # What a record has in place of a value that was passed in.

# {"processes": [...], "logs": [...]}, from `procfs.describe` and `Commands.written`. Of a process, only
# `pid`, `parent`, `argv` and `cwd` are needed. Its `policy` is given if that is narrower than the run's.
Report = dict[str, Any]
_Entry = dict[str, Any]


class Process(NamedTuple):
    """A background process. `pid` is its id inside the run, and `ports` are the TCP ports that it listens on."""

    pid: int
    parent: int | None
    argv: list[str]
    cwd: str
    ports: list[int]


class Output(NamedTuple):
    """The end of what background processes wrote to `stream`. `writers` has the argv of each, by its id."""

    writers: dict[int, list[str]]
    stream: str
    text: bytes
    size: int  # Of all that they wrote.
    id: str


def write(sink: Sink, sandbox: Sandbox, root: str, report: Report, **memory: str | None) -> str | None:
    """Store a report, and give the next `State.processes`. `root` is where the sandbox has its root now.

    `memory` is `image=NAME`, or `why=` no process has its memory there, or both. An image may hold only the files
    of /dev/shm. A last record keeps the output of processes that ended.
    """
    previous = load_record(sink, sandbox.state.processes) if sandbox.state.processes else {}
    if not (report["processes"] or previous.get("processes") or memory):
        return None
    passed = host.chosen_variables()
    withheld = sorted({*passed, *previous.get("withheld", ())})
    given, pids = sandbox.command_environment(sandbox.start.policy), {one["pid"] for one in report["processes"]}
    earlier = {one["pid"]: one for one in previous.get("processes", ())}

    def redacted(text: str) -> str:
        for name in passed:
            text = text.replace(given[name], _PLACEHOLDER % name) if len(given.get(name, "")) >= _SHORTEST_SECRET else text
        return text

    def entry(one: _Entry) -> _Entry:
        argv, env = list(map(redacted, _argv(one["argv"]))), one.get("env", {})
        env = {name: redacted(value) for name, value in env.items() if given.get(name) != value and name not in withheld}
        # A process that an earlier driver started holds values that this one may not know to be secret.
        if withheld and (old := earlier.get(one["pid"])) and (old["argv"][0], len(old["argv"])) == (argv[0], len(argv)):
            argv, env = old["argv"], old["env"]
        kept = {key: one[key] for key in ("pid", "cwd", "streams", "ports", "policy") if one.get(key)}
        kept |= {"owner": one["owner"]} if sandbox.start.policy.system else {}  # Other runs have one id.
        kept |= {"parent": one["parent"] if one["parent"] in pids else None, "argv": argv, "env": env}
        return _moved(kept, root, sandbox.start.root)

    entries = list(map(entry, report["processes"]))
    names = {str(pid): one["argv"] for pid, one in (earlier | {one["pid"]: one for one in entries}).items()}
    names = {pid: argv for log in previous.get("logs", ()) for pid, argv in log["writers"].items()} | names
    logs = [
        {
            **{key: log[key] for key in ("id", "stream", "size")},
            "open": bool(log["pipe"]),
            "text": sink.put(log["text"]),
            "writers": {pid: names.get(pid, argv[:1]) for pid, argv in log["writers"].items()},
        }
        for log in report["logs"]
    ]
    record = {"processes": entries, "logs": logs, "withheld": withheld, **memory}
    return sink.put(encode_record(record, Links(blobs=[log["text"] for log in logs])))


def _argv(argv: list[str]) -> list[str]:
    """A part of a command that bash runs itself shows only the script that we start every command with."""
    return _SUBSHELL if len(argv) > 3 and any(word.startswith(("__sp_x=", "PATH=/usr/bin:")) for word in argv[3:5]) else argv


def _moved(entry: _Entry, old: str, new: str) -> _Entry:
    if old == new:
        return entry
    lists = {key: [word.replace(old, new) for word in entry[key]] for key in ("argv", "streams") if key in entry}
    env = {name: value.replace(old, new) for name, value in entry["env"].items()}
    return entry | lists | {"env": env, "cwd": entry.get("cwd", old).replace(old, new)}


def read(source: Source, oid: str) -> Report:
    """A record, with the text of its logs."""
    record: Report = load_record(source, oid)
    return record | {"logs": [log | {"text": source.get(log["text"])} for log in record["logs"]]}


def image(source: Source, oid: str) -> str | None:
    """The name of the image that a record was written with."""
    name: str | None = load_record(source, oid).get("image")
    return name


def listed(report: Report) -> list[Process]:
    pids = {one["pid"] for one in report["processes"]}
    return [
        Process(one["pid"], one["parent"] if one["parent"] in pids else None, _argv(one["argv"]), one.get("cwd", ""), ports)
        for one in report["processes"]
        for ports in [one.get("ports", [])]
    ]


def outputs(report: Report) -> list[Output]:
    return [
        Output({int(pid): _argv(argv) for pid, argv in log["writers"].items()}, *(log[key] for key in Output._fields[1:]))
        for log in report["logs"]
        if log["text"]
    ]


def explain(record: Report, reasons: dict[int, str]) -> str:
    """Why some of a record's processes go without their memory. Each is named, unless all have the same reason."""
    entries = record["processes"]
    if len({reasons.get(one["pid"]) for one in entries}) == 1:
        return reasons[entries[0]["pid"]]
    names: dict[str, list[str]] = {}
    for one in entries:
        if one["parent"] is None:
            names.setdefault(reasons.get(one["pid"], "kept its memory"), []).append(f"`{_name(one)}`")
    return "; ".join(f"{', '.join(dict.fromkeys(named))}: {why}" for why, named in names.items())


def bring_back(sandbox: Sandbox, record: Report, reasons: dict[int, str], look: Callable[[], Report]) -> None:
    """Restart those of a record's processes that have a reason, and tell the sandbox how each came back."""
    kept = [one for one in record["processes"] if one["pid"] not in reasons]
    sandbox.fates = [_fate(one, "memory", None) for one in kept]
    sandbox.restored, sandbox.why_restored = "memory", None
    if reasons:
        sandbox.restored, troubles = _restart(sandbox, record, reasons, look)
        sandbox.why_restored = "; ".join([explain(record, reasons), *troubles])


def _fate(entry: _Entry, how: str, why: str | None) -> _Entry:
    return {"pid": entry["pid"], "command": _name(entry), "how": how, "why": why}


def _restart(sandbox: Sandbox, record: Report, reasons: dict[int, str], look: Callable[[], Report]) -> tuple[str, list[str]]:
    """In a sandbox that has just come up, start a record's processes in their first order, each in its jail.

    Gives "restarted", or "lost" if any did not come back, and what went wrong. `look` reports what runs now.
    """
    root, _ = sandbox.up()
    entries = [_moved(one, sandbox.start.root, root) for one in record["processes"] if one["pid"] in reasons]
    # A subshell that runs no program, or only sleeps, is a loop or a list that bash alone knows the rest of.
    subshells = [one for one in entries if one["argv"] == _SUBSHELL and one["parent"] is None]
    loops = [one for one in subshells if all(top["argv"][0] == "sleep" for top in _tops(entries, one["pid"]))]
    tops = list(_tops([one for one in entries if one not in loops], None))
    troubles = [f"`{_name(one)}` is not to be restarted" for one in tops if _forbidden(one)]
    troubles += ["a part of a shell command cannot be restarted"] if loops else []
    notes = ["programs were restarted without the shell commands around them"] if subshells != loops else []
    sandbox.fates += [_fate(one, "lost", "it is not to be restarted") for one in tops if _forbidden(one)]
    sandbox.fates += [_fate(one, "lost", "a part of a shell command cannot be restarted") for one in loops]
    daemons: Counter[tuple[str, ...]] = Counter()  # What restarted programs have started and let go of, as before.
    for pipeline in _pipelines([one for one in tops if not _forbidden(one)]):
        if len(pipeline) == 1 and daemons[_form(pipeline[0])] > 0:
            daemons[_form(pipeline[0])] -= 1
            continue
        policy = sandbox.start.policy
        policy &= Policy.from_json(pipeline[0]["policy"]) if "policy" in pipeline[0] else policy
        script = " | ".join(_script(one, sandbox.command_environment(policy), policy) for one in pipeline)
        ports = {port for one in pipeline for port in _ports(entries, one)}
        before = {one["pid"] for one in look()["processes"]}
        with sandbox.store.batch() as batch:
            sandbox.execute(batch, f"{script} &", policy)
        if trouble := _await(look, before, ports):
            troubles.append(f"`{_name(pipeline[0])}` {trouble}")
            sandbox.fates.append(_fate(pipeline[0], "lost", f"it {trouble}"))
        new = {one["pid"]: one for one in look()["processes"] if one["pid"] not in before}
        daemons += Counter(_form(one) for one in new.values() if one["parent"] not in new) - Counter(map(_form, pipeline))
        for pid in new:
            sandbox.fates.append(_fate(pipeline[0], "restarted", reasons[pipeline[0]["pid"]]) | {"pid": pid})
    sandbox.dirty = True
    return "lost" if troubles else "restarted", troubles + notes


def _name(entry: _Entry) -> str:
    return " ".join(entry["argv"])[:60]


def _form(entry: _Entry) -> tuple[str, ...]:
    """A command line without the values of its options, which may be descriptors or process ids."""
    return tuple(word.partition("=")[0] if word.startswith("-") else word for word in entry["argv"])


def _forbidden(entry: _Entry) -> bool:
    return bool(entry["env"].get("SHEPHERD_RESTART") == "0")


def _tops(entries: list[_Entry], parent: int | None) -> Iterator[_Entry]:
    """The programs under `parent`. Each starts its own children again; a subshell cannot."""
    for one in entries:
        if one["parent"] == parent:
            yield from _tops(entries, one["pid"]) if one["argv"] == _SUBSHELL else [one]


def _ports(entries: list[_Entry], entry: _Entry) -> set[int]:
    """Those that were asked for. One that the kernel chose will be another next time."""
    own = {port for port in entry.get("ports", ()) if port < 32768}
    return own.union(*(_ports(entries, one) for one in entries if one["parent"] == entry["pid"]))


def _stream(entry: _Entry, number: int) -> str:
    return str(entry["streams"][number]) if "streams" in entry else ""


def _pipelines(entries: list[_Entry]) -> list[list[_Entry]]:
    found: list[list[_Entry]] = []
    for one in entries:
        feeding = [line for line in found if _stream(one, 0).startswith("pipe:") and _stream(line[-1], 1) == _stream(one, 0)]
        if feeding:
            feeding[0].append(one)
        else:
            found.append([one])
    return found


def _script(entry: _Entry, given: dict[str, str], policy: Policy) -> str:
    argv = entry["argv"]
    if len(argv) == 1 and not argv[0].startswith("/"):  # A title, such as `npm run dev`.
        argv = argv[0].split()
    argv = ["env", "-i", *(f"{name}={value}" for name, value in (given | entry["env"]).items()), *argv]
    argv = [re.sub(r"\$\{SHEPHERD_ENV:(\w+)\}", lambda found: given.get(found[1], ""), word) for word in argv]
    if (owner := entry.get("owner")) and owner[0] and policy.system:
        argv = ["setpriv", f"--reuid={owner[0]}", f"--regid={owner[1]}", "--clear-groups", *argv]
    redirections = ""
    for number, operator in enumerate(("<", ">>", "2>>")):
        path = _stream(entry, number)
        if path.startswith("/") and not path.startswith(("/dev/pts/", "/run/")) and not path.endswith(" (deleted)"):
            redirections += f" {operator}{shlex.quote(path)}"
    if _stream(entry, 2) and _stream(entry, 2) == _stream(entry, 1):
        redirections += " 2>&1"
    return f"{{ cd -- {shlex.quote(entry.get('cwd', '.'))} && exec {shlex.join(argv)}{redirections}; }}"


def _await(look: Callable[[], Report], before: set[int], ports: set[int]) -> str | None:
    """Wait until what was just started listens on `ports`, and is at rest. Gives the trouble, if it does not."""
    began = time.monotonic()
    while True:
        new = [one for one in look()["processes"] if one["pid"] not in before]
        if not new:
            return "ended when it was restarted"
        if not (missing := ports.difference(*(one.get("ports", ()) for one in new))):
            # A database listens while it is still recovering.
            if not ports or not any(one.get("working") for one in new) or time.monotonic() > began + _PATIENCE / 3:
                return None
        elif time.monotonic() > began + _PATIENCE:
            return f"does not listen on port {min(missing)} again"
        time.sleep(0.01)
