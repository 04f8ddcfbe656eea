"""What verbs share: their options, the history, and the run that a ref means."""

import os
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shepherd.cli.failures import UsageError
from shepherd.errors import ShepherdError
from shepherd.history import reports
from shepherd.history.history import History, open_history
from shepherd.store import location
from shepherd.store.runs import RunRecord
from shepherd.trace.commit import Commit
from shepherd.trace.grants import relative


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
        group.add_argument(
            "--image", metavar="IMAGE", help="a system root in place of this machine's: a path or docker://NAME"
        )


def grant_options(parser: ArgumentParser, *, more: bool = False) -> None:
    """For a verb that makes a new run, or gives a fork `more`. `running.granted` turns them into handles."""
    usual = "those of the run" if more else "write in a copy of the workspace, and no network"
    group = parser.add_argument_group(f"grants (by default: {usual})")
    group.add_argument(
        "--network", action="append", default=[], metavar="HOST", help="may reach HOST; `any`: any public one"
    )
    group.add_argument("--system", action="store_true", help="may install packages, in a private copy of the system")
    if not more:
        group.add_argument("--read-only", action="append", default=[], metavar="DIR", help="may not write in DIR; `.`: here")


def in_image_option(parser: ArgumentParser) -> None:
    said = "work in the image's own working directory, not in a copy of yours; implies --system"
    parser.add_argument("--in-image", action="store_true", help=said)


def live_option(parser: ArgumentParser) -> None:
    parser.add_argument("--live", action="store_true", help="sync before each prompt, and apply after each step")


def tag_option(parser: ArgumentParser, help: str = "a label, which its forks keep, for `ls --tag`") -> None:
    parser.add_argument("--tag", action="append", default=[], metavar="K=V", help=help)


def pairs(flag: str, words: list[str]) -> dict[str, str]:
    if wrong := [word for word in words if "=" not in word]:
        raise UsageError(f"{flag} {wrong[0]} has no value.", f"Write {flag} {wrong[0]}=VALUE.")
    return dict(word.split("=", 1) for word in words)


def find_root() -> str:
    """The nearest directory with a store, or else this one."""
    try:
        return str(location.nearest_root(Path.cwd()))
    except FileNotFoundError:
        raise ShepherdError("The current directory no longer exists.", "Change to another, or give one with -C.") from None


def chosen_store(args: Namespace) -> str | None:
    return args.store or os.environ.get("SHEPHERD_STORE")


def history(args: Namespace) -> History:
    """The runs of the workspace that the options mean, for a verb that needs no sandbox."""
    opened: History = args.cleanup.enter_context(closing(open_history(args.root or find_root(), chosen_store(args))))
    return opened


def newest(history: History) -> str:
    if not (records := history.records()):
        cause = f"There are no runs in {history.root} yet."
        raise ShepherdError(cause, "Make one with `shepherd run`, or see `shepherd demo`.")
    return records[-1].id


def last_active(history: History) -> str:
    """The run that was last made, took a step or went back."""
    return max(history.records(), key=history.store.active_at).id if history.records() else newest(history)


def within(root: Path, path: str) -> str:
    """A path as the user typed it, made relative to the root. It starts here, if here is in the workspace."""
    here = os.getcwd()
    start = here if os.path.commonpath([here, root]) == str(root) else root
    return os.path.relpath(os.path.join(start, path), root)


def paths(root: Path, given: list[str]) -> list[str]:
    return [relative(within(root, path)) for path in given]


def command_line(words: list[str], verb: str, ref: str) -> str:
    """One word is a line of bash, and more are quoted."""
    if not words:
        raise UsageError("No command was given.", f"Write: shepherd {verb} {ref} -- COMMAND")
    return words[0] if len(words) == 1 else shlex.join(words)


def record_json(history: History, record: RunRecord) -> dict[str, Any]:
    usage = history.usage(record)
    fork = usage.fork
    return reports.describe(history, record) | {"usage": vars(usage), "fork": fork and asdict(fork)}


def locate(history: History, ref: str, *, sole: bool = False) -> tuple[RunRecord, Commit]:
    """A ref's commit, and a run that has it: the one named, or else the one that made it, or else any.

    A verb that changes the run wants the `sole` one, and so never guesses.
    """
    commit, store = history.commit(ref), history.store
    if named := store.run(ref.partition("@")[0]):
        return named, commit

    def has(record: RunRecord) -> bool:
        return any(commit.id in store.ancestry(head, commit.step) for head in (record.head, *store.shelved(record.id)))

    maker = store.maker(commit.id)
    holders = filter(has, sorted(store.runs(), key=lambda record: record.id != maker))
    found = next(holders, None)
    if found is None:
        raise ShepherdError(f"Commit {ref} belongs to no run.", "Its run was discarded. `shepherd ls` lists the rest.")
    if sole and (other := next(holders, None)):
        raise UsageError(f"Both {found.name} and {other.name} have commit {ref}.", f"Name the run first: {found.name} {ref}")
    return found, commit
