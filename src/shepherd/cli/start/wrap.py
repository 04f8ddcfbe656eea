"""`shepherd wrap`: run an unmodified agent in the sandbox. `fork` and `resume` come here to revive one."""

import argparse
import os
import shutil
from argparse import ArgumentParser, Namespace
from contextlib import closing

from shepherd.cli import common, output, render, running
from shepherd.errors import ShepherdError
from shepherd.integrations.wrap import home, upstream
from shepherd.integrations.wrap.session import Session
from shepherd.runtime import internal
from shepherd.runtime.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "shepherd wrap [OPTIONS] -- AGENT [ARGUMENT...]"
    parser.add_argument("agent", nargs=argparse.REMAINDER, metavar="AGENT", help="the agent's own command line")
    parser.add_argument("--name", help="a name for the run (default: the agent's)")
    parser.add_argument(
        "--home", action="append", default=[], metavar="PATH", help="bring a copy of this from your home, less its keys"
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="give the agent this environment variable"
    )
    common.grant_options(parser)
    common.sandbox_options(parser)


def run(args: Namespace) -> int:
    words = args.agent[1:] if args.agent[:1] == ["--"] else args.agent
    if not words:
        raise common.UsageError("There is no agent to run.", "Give its command line: shepherd wrap -- mini -t TASK")
    ws, env = running.workspace(args), dict(map(_variable, args.env))
    argv = (_program(words[0], str(ws.root)), *words[1:])
    for text in (*argv, *env.values()):
        if upstream.without_keys(os.fsencode(text)) != os.fsencode(text):
            raise common.UsageError("An argument or a variable holds an API key.", "Leave it out: the gateway adds it.")
    if not upstream.configured():
        output.note("Neither ANTHROPIC_API_KEY nor OPENAI_API_KEY is set, so the agent's model calls will fail.", "yellow")
    made = internal.open_for_agent(ws, args.name, running.granted(ws, args), argv)
    try:
        session = args.cleanup.enter_context(closing(Session(made, 2 if args.json else 1)))
        archive, left_out = home.pack(args.home, session.key)
        for path in left_out:
            output.note(f"Left out {output.line(path)}, which holds a secret.", "dim")
        output.note(f"Recording as {made.name}. Your own files do not change until you apply it.", "dim")
        session.start(env, archive if args.home else None)
    except BaseException:
        made.discard()
        raise
    with closing(session):
        code = _wait(session, made)
    return _report(made, args, code)


def go_on(run: Run, args: Namespace, *, paused: bool = False) -> int:
    """Resume a wrapped run's agent from its head, on this terminal. If it cannot, say that the run is an open one."""
    where = f"{run.name} at step {run.head.step}"
    if paused:
        output.result(
            args, running.run_json(run), f"{where}. `shepherd resume {run.name}` revives its agent, where CRIU holds it."
        )
        return 0
    if run.status in ("finished", "failed"):
        raise ShepherdError(f"The agent of {run.name} has ended.", f"`shepherd fork {run.name}@STEP` revives it at a step.")
    if run.status in ("running", "paused") and internal.dispatcher(run).is_driven(run.id):
        output.result(args, running.run_json(run.resume()), f"{run.name} continues, in the process that drives it.")
        return 0
    with closing(Session(run, 2 if args.json else 1)) as session:
        output.note(f"Reviving the agent of {where}.", "dim")
        reason = session.revive()
        code = None if reason else _wait(session, run)
    if reason is None:
        return _report(run, args, code)
    lines = [
        f"The agent cannot be revived: {output.line(reason).rstrip('.')}.",
        f"{run.name} is an open run, with the files and the conversation of step {run.head.step}.",
        f"Work in it: shepherd shell {run.name}. Export the conversation: shepherd export {run.name} --jsonl",
    ]
    output.result(args, running.run_json(run) | {"not_revived": reason}, "\n".join(lines))
    return 0


def _wait(session: Session, run: Run) -> int | None:
    try:
        return session.wait()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"What the agent did is kept. `shepherd resume {run.name}` continues.") from None


def _report(run: Run, args: Namespace, code: int | None) -> int:
    """Standard output is the agent's, so this goes to standard error."""
    if internal.history(run).store.run(run.id) is None:
        raise ShepherdError("The run was discarded while its agent was at work.", "`shepherd ls` lists the rest.")
    name, changed = run.name, output.count(len(run.changes()), "file")
    output.note(f"{name} is {run.status} at step {run.head.step}, with {changed} changed.", "bold")
    last = (["resume", name], "resume the agent") if code is None else (["apply", name], "take its changes")
    render.suggest((["log", name], "see its steps, to fork or revert to any"), last)
    output.result(args, running.run_json(run) | {"exit_code": code})
    return 1 if code is None else code


def _variable(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not name or not (equals or name in os.environ):
        raise common.UsageError(
            f"--env {given}: there is no such variable.", "Give NAME=VALUE, or the name of one that is set."
        )
    return name, value if equals else os.environ[name]


def _program(given: str, root: str) -> str:
    """Its full path, or its path from the root if it is the project's, whose place differs between backends."""
    if (found := shutil.which(given) or shutil.which(os.path.join(root, given) if "/" in given else given)) is None:
        raise ShepherdError(f"There is no program {given}.", "Install the agent, and put it on PATH or give its full path.")
    # The sandbox shows a directory at its real path. The program's own link stays: a virtual environment's Python is one.
    path = os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
    return f".{path[len(root) :]}" if path.startswith(root + "/") else path
