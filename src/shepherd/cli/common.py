"""What verbs share: their options, the workspace, and the run that a ref means."""

from __future__ import annotations

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shepherd.cli import output
from shepherd.errors import ShepherdError
from shepherd.store import location

if TYPE_CHECKING:
    from shepherd.runtime.handles import Handle
    from shepherd.runtime.run import Run
    from shepherd.runtime.workspace import Workspace
    from shepherd.store.store import RunRow
    from shepherd.trace.commit import Commit


class UsageError(ShepherdError):
    """The command itself is wrong. It exits with 2."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP, which end a verb as Ctrl-C does."""


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if 0 < kind(text) < float("inf"):
                return kind(text)
        raise ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number above 0")

    return parse


def text(given: str | bytes, what: str) -> str:
    """An argument or an input that a model is to read."""
    with suppress(UnicodeDecodeError):
        decoded = os.fsencode(given).decode("utf-8-sig")
        if "\0" not in decoded:
            return decoded
    raise UsageError(f"{what} is not UTF-8 text.", "Save it as UTF-8, or convert it with `iconv -f ENCODING -t utf-8`.")


def sandbox_options(parser: ArgumentParser, *, image: bool = False) -> None:
    """For a verb that may run commands. Only one that makes a new run takes an `image`."""
    group = parser.add_argument_group("sandbox")
    group.add_argument("--backend", choices=("auto", "overlay", "copy"), help="default: $SHEPHERD_BACKEND, or auto")
    group.add_argument("--unenforced", action="store_true", help="go ahead on a host that cannot enforce grants")
    if image:
        group.add_argument("--image", metavar="PATH", help="a system root to use in place of this machine's")


def grant_options(parser: ArgumentParser) -> None:
    """For a verb that makes a new run. `granted` turns them into handles."""
    group = parser.add_argument_group("grants (by default: write in a copy of the workspace, and no network)")
    group.add_argument(
        "--network", action="append", default=[], metavar="HOST", help="may reach HOST; `any`: any public one"
    )
    group.add_argument("--system", action="store_true", help="may install packages, in a private copy of the system")
    group.add_argument("--read-only", action="append", default=[], metavar="DIR", help="may not write in DIR; `.`: here")


def granted(ws: Workspace, args: Namespace) -> list[Handle]:
    from shepherd.trace.grants import ReadOnly

    frozen = [ws.repo(within(ws, path), ReadOnly) for path in args.read_only]
    handles: list[Handle] = [*([] if any(one.path == ws.root for one in frozen) else [ws.repo()]), *frozen]
    if hosts := [host for value in args.network for host in value.split(",")]:
        handles.append(ws.network(*("*" if host == "any" else host for host in hosts)))
    return [*handles, ws.system()] if args.system else handles


def within(ws: Workspace, path: str) -> str:
    """A path as the user typed it, made relative to the root. It starts here, if here is in the workspace."""
    here = os.getcwd()
    start = here if os.path.commonpath([here, ws.root]) == str(ws.root) else ws.root
    return os.path.relpath(os.path.join(start, path), ws.root)


def find_root() -> str:
    """The nearest directory with a store, or else this one."""
    try:
        return str(location.nearest_root(Path.cwd()))
    except FileNotFoundError:
        raise ShepherdError("The current directory no longer exists.", "Change to another, or give one with -C.") from None


def workspace(args: Namespace, *, warns: bool = False) -> Workspace:
    """The workspace that the options mean. It is closed when the verb ends, and Ctrl-C leaves its runs interrupted.

    Warnings are shown for a verb that may run commands, and for one that says it `warns`.
    """
    from shepherd.runtime import workspace as opening

    ws = opening.workspace(
        args.root or find_root(),
        store=args.store or os.environ.get("SHEPHERD_STORE"),
        backend=getattr(args, "backend", None) or os.environ.get("SHEPHERD_BACKEND") or "auto",
        image=getattr(args, "image", None),
        unenforced=getattr(args, "unenforced", False),
    )
    ws._site.progress = output.progress
    if warns or hasattr(args, "backend"):
        output.show_warnings()
    args.cleanup.enter_context(ws)
    return ws


def newest(ws: Workspace) -> str:
    if not (runs := ws.runs()):
        raise ShepherdError(f"There are no runs in {ws.root} yet.", "Make one with `shepherd run`, or see `shepherd demo`.")
    return runs[-1].id


def run_json(run: Run) -> dict[str, Any]:
    from dataclasses import asdict

    from shepherd.runtime import history

    fork = (usage := run.usage).fork
    return history.describe(run._site, run._row) | {"usage": vars(usage), "fork": fork and asdict(fork)}


def locate(ws: Workspace, ref: str, *, sole: bool = False) -> tuple[Run, Commit]:
    """A ref's commit, and a run that has it: the one named, or else the one that made it, or else any.

    A verb that changes the run wants the `sole` one, and so never guesses.
    """
    commit, store = ws.commit(ref), ws._site.store
    if row := store.run(ref.partition("@")[0]):
        return ws.get(row.id), commit

    def has(row: RunRow) -> bool:
        return any(commit.id in store.ancestry(head, commit.step) for head in (row.head, *store.shelved(row.id)))

    maker = store.maker(commit.id)
    holders = filter(has, sorted(store.runs(), key=lambda row: row.id != maker))
    if (row := next(holders, None)) is None:
        raise ShepherdError(f"Commit {ref} belongs to no run.", "Its run was discarded. `shepherd ls` lists the rest.")
    if sole and (other := next(holders, None)):
        raise UsageError(f"Both {row.name} and {other.name} have commit {ref}.", f"Name the run first: {row.name} {ref}")
    return ws.get(row.id), commit
