"""Making a run: from the user's directory, or as a branch of another."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shepherd.runtime.engine.binding import Binding
from shepherd.runtime.engine.session import Session
from shepherd.runtime.tasks.handlers import with_installed
from shepherd.runtime.tasks.run_options import Tag
from shepherd.sandbox.rootfs import unpack
from shepherd.store import location, migrate
from shepherd.store.objects import Batch
from shepherd.store.runs import How, InfoChange, RunInfo, RunRecord, Source, new_run_id
from shepherd.store.worktree.snapshot import snapshot
from shepherd.trace import tree as trees
from shepherd.trace.commit import Commit, Origin, State, write_commit
from shepherd.trace.effects import Start
from shepherd.trace.outcomes import Returned


def load_image(session: Session, batch: Batch, source: str) -> dict[str, Any]:
    """`Start.image`, for a path or a name in a registry."""
    return unpack.load_source(session.history.store, batch, source, session.progress) | {"source": source}


def has_own_files(session: Session, source: str) -> bool:
    """Whether the workspace, mounted at an image's working directory, would hide anything."""
    with session.history.store.batch() as batch:
        image = load_image(session, batch, source)
        return image["workdir"] != "/" and trees.inside(trees.lookup(batch, image["tree"], image["workdir"])) != trees.EMPTY


def from_directory(
    session: Session, name: str | None, start: Start, binding: Binding, image: str | None, tags: Mapping[str, Tag]
) -> str:
    """Snapshot the user's files as step 0 of a new run. Gives its id."""
    root, store = session.history.root, session.history.store
    if name is not None:
        store.check_name(name)
    store.keep_reserve()
    location.point(root, store.directory)
    if migrate.destination(root, store.directory):
        say = "`git clean -x` would delete the runs in %s. `shepherd migrate` moves them to a safe place."
        logging.getLogger("shepherd").warning(say, store.directory)
    with store.batch() as batch:
        start = replace(start, image=load_image(session, batch, image) if image else None)
        info = RunInfo("", enforced=session.backend.enforcement(start), tags=tags)
        first = snapshot(store, batch, root, start.policy, session.progress, alone=bool(image))
        return from_tree(session, batch, name, replace(start, outside=first.outside), first.tree, binding, info)


def from_tree(
    session: Session,
    batch: Batch,
    name: str | None,
    start: Start,
    tree: str,
    binding: Binding,
    info: RunInfo,
    anchor: str | None = None,
) -> str:
    """Commit step 0 of a new run, with a seed of its own. Gives its id."""
    store, run, start = session.history.store, new_run_id(), replace(start, seed=int.from_bytes(os.urandom(6)))
    oid, _ = write_commit(batch, None, start, Returned(), State(tree), Origin(), time=time.time())
    stem = start.task["name"] if start.task else os.path.basename(start.agent[0]) if start.agent else "run"
    with batch.publish():
        store.index_commit(oid, None, 0, run, anchor)
        store.add_run(run, name, stem, oid, "paused" if start.task else "open", binding.noted_in(info._replace(start=oid)))
    session.bindings[run] = binding
    return run


def branch(
    session: Session, source: RunRecord, commit: Commit, name: str | None, how: How, change: InfoChange | None = None
) -> str:
    """A new run whose head is `commit`. It is one row in the index, and nothing more until it takes a step."""
    return branches(session, source, commit, [name], how, change)[0]


def branches(
    session: Session,
    source: RunRecord,
    commit: Commit,
    names: Sequence[str | None],
    how: How,
    change: InfoChange | None = None,
) -> list[str]:
    """A branch for each of `names`, in one transaction: all of them, or none."""
    history, runs, old = session.history, [new_run_id() for _ in names], source.info
    start, binding = history.start(source), session.binding(source.id)
    handlers = with_installed(binding.handlers)
    info = RunInfo(
        old.start, task=old.task, model=old.model, models=old.models, handlers=old.handlers, imported=old.imported
    )
    info = info._replace(granted=old.granted, agent=old.agent, direct=old.direct, tags=old.tags)
    info = change(info) if change else info
    info = info._replace(
        handlers=tuple(dict.fromkeys([*info.handlers, *(one.name for one in handlers if one.required)])),
        source=Source(source.id, commit.id, how),
        enforced=session.backend.enforcement(history.start(source._replace(info=info)), old.enforced.get("user", "root")),
    )
    stem = f"{source.name.partition('-fork')[0]}-{how}"
    with history.store.db.transaction():
        for run, name in zip(runs, names, strict=True):
            history.store.add_run(run, name, stem, commit.id, "paused" if start.task else "open", info)
    trace = history.trace(source).to(commit)
    for run in runs:
        session.bindings[run] = replace(binding, handlers=handlers, error=None)
        history.remember(run, trace)
    return runs
