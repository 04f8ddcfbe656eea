"""The entry point. It imports the chosen verb's module and no other, so that each verb starts quickly."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from shepherd.cli import output
from shepherd.cli.failures import Terminated, UsageError, explain
from shepherd.errors import ShepherdError

GROUPS = {
    "Start": {
        "demo": "see what Shepherd does, with no key and no network",
        "run": "have a model work on a private copy of this directory",
        "open": "make a run with no task, to drive by hand",
        "wrap": "run your own agent, and record each of its steps",
        "harbor": "run Harbor tasks, and report avg@k",
    },
    "Look": {
        "ls": "list the runs",
        "log": "list a run's steps, or draw its branches",
        "show": "show one step: its effect, outcome and diff",
        "diff": "show what a run changed, or compare two steps",
        "cat": "print a file as it was after a step",
        "blame": "show which step and prompt wrote each line of a file",
        "bisect": "find the first step after which a check fails",
        "ui": "see all of it in a browser",
    },
    "Go back": {
        "undo": "take back the last prompt, in the run and in your directory",
        "redo": "take an undo back",
        "fork": "branch off from any step, and continue from there",
        "revert": "take a run back to a step, in place",
        "replay": "run a task again from its record, with no model call",
    },
    "Steer": {
        "say": "add a note to the agent's conversation",
        "pause": "hold a run before its next step",
        "resume": "continue a run",
        "stop": "end a run's task and its processes",
        "exec": "run a command in a run, as a step",
        "shell": "type commands into a run, or into a fork of a step",
    },
    "Background processes": {
        "ps": "list a run's background processes",
        "logs": "print what they wrote",
        "port": "reach one of a run's ports from this machine",
    },
    "Keep or drop": {
        "apply": "merge a run's changes into your directory",
        "unapply": "take an apply back",
        "sync": "merge your changes and commits into a run",
        "merge": "merge another run's changes into a run",
        "discard": "drop runs",
        "export": "write a run as a Git branch, a bundle or JSON Lines",
        "import": "add the run in a bundle to this store",
    },
    "Set up and maintain": {
        "mcp": "serve a run's tools to an MCP client",
        "setup": "get CRIU, so that forks keep their servers' memory",
        "doctor": "say what works on this machine, and how to fix the rest",
        "check": "look for damage in the store",
        "gc": "free what no run needs",
        "migrate": "move the store to where `git clean` leaves it",
        "completion": "print a script that completes verbs and run names",
    },
}
VERBS = {verb: summary for group in GROUPS.values() for verb, summary in group.items()}
_FOLDERS = ("start", "look", "rewind", "steer", "processes", "results", "admin")  # One for each group.
_FOLDER_OF = {verb: folder for folder, group in zip(_FOLDERS, GROUPS.values(), strict=True) for verb in group}
DAILY = ("wrap", "log", "diff", "undo", "apply")


class Parser(argparse.ArgumentParser):
    @property
    def actions(self) -> list[argparse.Action]:
        return self._actions

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}.", f"See `{self.prog} --help`.")


def overview() -> str:
    lines = ["usage: shepherd VERB [ARGUMENTS]", "", "Make an AI agent's run reversible: fork, revert and replay any step."]
    rest = {title: {verb: verbs[verb] for verb in verbs if verb not in DAILY} for title, verbs in GROUPS.items()}
    for title, verbs in {"Every day": {verb: VERBS[verb] for verb in DAILY}, **rest}.items():
        lines += ["", output.paint(title, "bold"), *(f"  {verb:<12}{summary}" for verb, summary in verbs.items())]
    lines += ["", "A REF is a run's name or id (its head), RUN@8 (after step 8), or the start of a commit's id."]
    return "\n".join([*lines, "Every verb takes --json, and has its own --help."])


def load(verb: str) -> tuple[ModuleType, Parser]:
    """A verb's module, and the parser of its arguments."""
    if verb not in VERBS:
        from difflib import get_close_matches

        close = get_close_matches(verb, VERBS, 1)
        raise UsageError(f"There is no verb {verb}.", f"Did you mean {close[0]}?" if close else "See `shepherd --help`.")
    module = import_module(f"shepherd.cli.{_FOLDER_OF[verb]}.{'import_' if verb == 'import' else verb}")
    about = f"{VERBS[verb][0].upper()}{VERBS[verb][1:]}."
    layout = partial(argparse.HelpFormatter, width=min(output.columns() or 100, 120) - 2)  # Or it imports `shutil` to ask.
    parser = Parser(f"shepherd {verb}", description=about, allow_abbrev=False, formatter_class=layout)
    module.add_arguments(parser)
    shared = parser.add_argument_group("options of every verb")
    shared.add_argument("--json", action="store_true", help="print the result, or the error, as JSON")
    shared.add_argument("-C", dest="root", metavar="DIR", help="the workspace (default: the nearest one, or else here)")
    shared.add_argument("--store", metavar="DIR", help="its store (default: $SHEPHERD_STORE, or its own)")
    return module, parser


def verb_first(words: list[str]) -> list[str]:
    """The options of every verb may also stand before it, as Git's do."""
    at = 0
    while at < len(words) and words[at].partition("=")[0] in ("--json", "-C", "--store"):
        at += 2 if words[at] in ("-C", "--store") else 1
    return [words[at], *words[:at], *words[at + 1 :]] if at < len(words) else []


def _dispatch(words: list[str], cleanup: ExitStack) -> int:
    verb, *rest = verb_first(words) or ["--help"]
    if verb == "help" and rest:
        verb, rest = rest[0], ["--help"]
    if verb in ("help", "-h", "--help"):
        print(overview())
        return 0
    if verb == "--version":
        print(f"shepherd {_version()}")
        return 0
    module, parser = load(verb)
    tail = next((name for name in ("command", "paths") if parser.get_default(name) == []), "")
    cut = rest.index("--") if "--" in rest and tail else len(rest)
    parse = parser.parse_intermixed_args if verb == "apply" else parser.parse_args  # Its paths may follow an option.
    args = parse(rest[:cut], argparse.Namespace(cleanup=cleanup))
    if cut < len(rest):  # argparse would drop a second `--` from the command.
        setattr(args, tail, [*getattr(args, tail), *rest[cut + 1 :]])
    return module.run(args) or 0


def _version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("shepherd-runtime")
    except PackageNotFoundError:
        return "(not installed)"


def _interrupt(*_: object) -> NoReturn:
    raise Terminated


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _interrupt)
        output.never_fail_to_encode()
    try:
        try:
            with ExitStack() as cleanup:
                cleanup.callback(output.status, "")
                code = _dispatch(words, cleanup)
            sys.stdout.flush()
            return code
        except (ShepherdError, KeyboardInterrupt, OSError) as error:
            if isinstance(error, BrokenPipeError) or os.environ.get("SHEPHERD_DEBUG"):
                raise
            return explain(error, "--json" in words[: words.index("--") if "--" in words else None])
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
