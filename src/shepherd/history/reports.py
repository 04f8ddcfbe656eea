"""Runs as their user sees them: the tree of a family of forks, and what there is to say of each run."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from shepherd.errors import Damaged
from shepherd.history import diffs, prompts
from shepherd.history.history import History
from shepherd.models import usage
from shepherd.store.runs import APPLIED, RunRecord, tag_text
from shepherd.store.store import Store
from shepherd.store.worktree import git_state
from shepherd.trace import summary
from shepherd.trace.changes import same_content
from shepherd.trace.commit import Commit, state, work_tree, workdir
from shepherd.trace.objects import load_record

_TASK = {"transcript": "conversation", "process": "task from its parked process", "replay": "task by replay of its body"}
_PROCESSES = {
    "memory": "processes, with their memory",
    "restarted": "processes, by a restart",
    "lost": "but the processes were lost",
}


class Segment(NamedTuple):
    """Steps that follow one another in one lane, from step `first`. They come `after` a commit, and lead to the head `tip`.

    A segment that `opens` leaves the lane to its left.
    """

    lane: int
    opens: bool
    first: int
    ids: Sequence[str]
    after: str | None
    tip: str


class Head(NamedTuple):
    """Where a run is, or where it was before a revert."""

    run: RunRecord
    shelved: bool


def family(store: Store, record: RunRecord) -> list[RunRecord]:
    """The runs that share a step 0, oldest first."""
    related = (other for other in store.runs() if other.info.start == record.info.start)
    return [other for other in related if not other.info.throwaway or other.id == record.id]


def layout(store: Store, records: Sequence[RunRecord]) -> tuple[list[Segment], dict[str, list[Head]]]:
    """A family's steps in reading order, and the heads among them.

    A branch stands whole, one lane to the right, under the step that it left. So lanes never cross.
    """
    heads: dict[str, list[Head]] = {}
    for record in records:
        heads.setdefault(record.head, []).append(Head(record, False))
    for record in records:
        left = store.shelved(record.id)
        regained = set(store.ancestry(record.head) if left else ())
        for oid in left:
            if oid not in regained:
                heads.setdefault(oid, []).append(Head(record, True))
    branches = _branches(store, heads)

    segments = []
    todo: list[tuple[int, bool, int, list[str], str | None]] = [(0, False, 0, ids, None) for ids in branches.pop(None)]
    while todo:
        lane, opens, first, ids, after = todo.pop()
        cut = next((at + 1 for at, oid in enumerate(ids) if oid in branches), len(ids))
        segments.append(Segment(lane, opens, first, ids[:cut], after, ids[-1]))
        sides = branches.pop(last := ids[cut - 1], [])
        if onward := ids[cut:] or (sides and sides.pop(0)):
            todo.append((lane, False, first + cut, onward, last))
        todo += [(lane + 1, True, first + cut, side, last) for side in reversed(sides)]
    return segments, heads


def _branches(store: Store, heads: Iterable[str]) -> dict[str | None, list[list[str]]]:
    """For each head, the steps that no earlier head has, under the id of the step before them."""
    parents = dict(
        store.db.query(
            """WITH RECURSIVE seen(id, parent) AS (
                 SELECT id, parent FROM commits WHERE id IN (SELECT value FROM json_each(?)) UNION
                 SELECT c.id, c.parent FROM commits c JOIN seen ON c.id=seen.parent)
               SELECT id, parent FROM seen""",
            json.dumps(list(heads)),
        )
    )
    known = {None, *parents}
    branches: dict[str | None, list[list[str]]] = {}
    for head in heads:
        ids, oid = [], head
        while oid in parents:
            ids.append(oid)
            oid = parents.pop(oid)
        if oid not in known:
            raise Damaged(f"the history of commit {head} is incomplete")
        if ids:
            branches.setdefault(oid, []).append(ids[::-1])
    return branches


def shared(history: History, record: RunRecord, other: Commit) -> int:
    """The last step that a run has in common with the history of a commit of its family."""
    trace = history.trace(record)
    ours, theirs = trace.ids, trace.to(other).ids
    return next(step for step in reversed(range(min(len(trace), other.step + 1))) if ours[step] == theirs[step])


def shelved(history: History, record: RunRecord) -> list[Commit]:
    """The heads that reverts left behind, but for those that the run has come back to."""
    commits = map(history.store.commit, history.store.shelved(record.id))
    return [commit for commit in commits if shared(history, record, commit) < commit.step]


def restored(record: RunRecord) -> str:
    """How a run came back, as far as that has happened. Unlike `Run.restored`, this starts nothing."""
    how = record.info.restored
    parts = [_TASK.get(how.task), _PROCESSES.get(how.processes)]
    why = f" ({how.why})" if how.why else ""
    return f"files; {'; '.join(filter(None, parts))}{why}" if any(parts) else ""


def describe(history: History, record: RunRecord) -> dict[str, Any]:
    """A run as JSON. It costs the same however long the run is."""
    store, info = history.store, record.info
    task, source = history.task(record), None
    if info.source:
        parent = store.run(info.source.run)
        source = info.source._asdict() | {"name": parent and parent.name, "step": store.commit(info.source.commit).step}
    return {
        "id": record.id,
        "name": record.name,
        "status": history.status(record.id),
        "head": record.head,
        "step": store.commit(record.head).step,
        "start": info.start,
        "created": info.created,
        "task": task["name"] if task else None,
        "model": info.model,
        "tags": dict(info.tags),
        "from": source,
        "restored": info.restored.to_json() or None,
        "enforced": dict(info.enforced),
        "handlers": list(info.handlers),
        "result": info.result,
        "error": {"cause": str(info.error), "hint": info.error.hint} if info.error else None,
    }


def applied(history: History, record: RunRecord) -> Literal["yes", "partly"] | None:
    """Whether the user's directory has the run's work. `None` if it has none of it."""
    store = history.store
    if not (oid := store.root(APPLIED + record.id)):
        return None
    last = load_record(store.objects, oid)
    if same_content(store.objects, work_tree(history.first(record)), last["theirs"]):  # An undo has taken it all back.
        return None
    given = store.commit(last["commit"])
    is_whole = last.get("head", given.id) == given.id and not diffs.between(store, given, store.commit(record.head))
    return "yes" if is_whole else "partly"


def daily(history: History, record: RunRecord) -> dict[str, Any]:
    """A run's first prompt, its Git branch, and how much of it the user's directory has."""
    head = history.store.commit(record.head)
    files = git_state.Recorded(history.store.objects, state(head).tree, history.start(record))
    top = git_state.main_top(files)
    has_work = not workdir(head) and work_tree(history.first(record)) != work_tree(head)
    given = applied(history, record) or ("no" if has_work else None)
    about = {"prompt": prompts.first_text(history, record), "branch": top and git_state.GitState(files, top).branch}
    return about | {"applied": given, "live": record.info.live, "held": list(record.info.held)}


def origin(described: dict[str, Any]) -> str:
    """Such as `fork of fix@8`."""
    source = described["from"]
    if not source:
        return ""
    name = source["name"] or "a discarded run"
    return f"replay of {name}" if source["how"] == "replay" else f"{source['how']} of {name}@{source['step']}"


def tags(described: dict[str, Any]) -> str:
    return " ".join(f"{key}={tag_text(value)}" for key, value in described["tags"].items())


def facts(history: History, record: RunRecord) -> list[tuple[str, str]]:
    """What there is to say of a run, as named lines. It reads every step."""
    about, used = describe(history, record), history.usage(record)
    steps = history.trace(record) if history.start(record).policy.hosts else ()
    contact = dict.fromkeys(host for commit in steps for host in summary.outside(commit))
    fork = used.fork
    saved, _, first_call = str(fork).partition("\n")
    enforced = about["enforced"]
    found = [
        ("from", origin(about)),
        ("tags", tags(about)),
        ("live", record.info.live and "each step is applied to your directory"),
        ("held back", ", ".join(record.info.held)),
        ("restored", restored(record)),
        ("saved", fork and fork.at and f"{saved.partition(': ')[2]}, against a restart"),
        ("model", about["model"]),
        ("tokens", ", ".join(filter(None, [summary.tokens(used), summary.dollars(used.cost) if used.cost else ""]))),
        ("cache", fork and fork.first_call and fork.first_call.input_tokens and first_call),
        ("backend", enforced.get("backend")),
        ("unenforced", "; ".join(enforced.get("unenforced", ()))),
        ("handlers", ", ".join(about["handlers"])),
        ("outside", contact and f"reached {', '.join(contact)}, which no fork or revert undoes"),
        ("result", None if about["result"] is None else summary.text_of(about["result"])),
        ("error", about["error"] and about["error"]["cause"]),
    ]
    return [(name, str(text)) for name, text in found if text]


def process_count(store: Store, commit: Commit) -> int:
    """How many background processes a commit holds."""
    oid = state(commit).processes
    return len(load_record(store.objects, oid)["processes"]) if oid else 0


def step_facts(store: Store, commit: Commit, why_no_memory: str | None) -> list[tuple[str, str]]:
    found = summary.facts(commit)
    if commit.usage.input_tokens and (call := usage.of_call(commit)):
        found.append(("cache", str(call)))
    if count := process_count(store, commit):
        memory = f"without memory: {why_no_memory}" if why_no_memory else "with memory"
        found.append(("processes", f"{count} in the background, {memory}"))
    return found
