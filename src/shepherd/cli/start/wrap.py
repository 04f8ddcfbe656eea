"""`shepherd wrap`: run an unmodified agent in the sandbox. `fork` and `resume` come here to revive one."""

import argparse
import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing

from shepherd.cli import common, output, render, running
from shepherd.cli.failures import UsageError
from shepherd.errors import ShepherdError
from shepherd.history import prompts
from shepherd.integrations.wrap import direct
from shepherd.integrations.wrap.session import Session
from shepherd.models.gateway import upstream
from shepherd.runtime import internal
from shepherd.runtime.program import agents
from shepherd.runtime.run import Run
from shepherd.runtime.workspace import Workspace
from shepherd.trace.commit import Commit, workdir


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "shepherd wrap [OPTIONS] AGENT [ARGUMENT...]"
    parser.add_argument("agent", nargs=argparse.REMAINDER, metavar="AGENT", help="the agent's own command line")
    parser.add_argument("--name", help="a name for the run (default: the agent's)")
    common.live_option(parser)
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--continue", dest="again", action="store_true", help="with the home that it last had here")
    origin.add_argument("--from", dest="ref", metavar="REF", help="start it anew on that step's files and home")
    parser.add_argument("--direct", action="store_true", help="no gateway: Claude Code or Codex uses its own sign-in")
    parser.add_argument(
        "--home", action="append", default=[], metavar="PATH", help="bring a copy of this from your home, less its keys"
    )
    parser.add_argument(
        "--env", action="append", default=[], metavar="NAME[=VALUE]", help="give the agent this environment variable"
    )
    common.in_image_option(parser)
    common.grant_options(parser)
    common.sandbox_options(parser, image=True)


def run(args: Namespace) -> int:
    words = args.agent[1:] if args.agent[:1] == ["--"] else args.agent
    if not (words or args.again or args.ref):
        raise UsageError("There is no agent to run.", "Give its command line: shepherd wrap --live claude")
    ws, env = running.workspace(args), dict(map(_variable, args.env))
    earlier, commit = running.locate(ws, args.ref) if args.ref else _last(ws, words) if args.again else (None, None)
    had = internal.start(earlier).agent if earlier else ()
    if not (words or had):
        raise UsageError(f"{args.ref} has no agent.", f"Name one: shepherd wrap --from {args.ref} claude")
    if earlier:
        ws = _with_its_image(ws, earlier, args)
    argv = list(words or had)
    argv[0] = argv[0] if args.image else _program(argv[0], str(ws.root))
    if earlier and not words:
        argv = agents.again(argv, _asked(earlier), resume=args.again)
    elif earlier and args.again and (earlier.prompts or agents.is_resuming(had)):
        argv = agents.resuming(argv)
    if any(map(upstream.holds_key, (*argv, *env.values()))):
        raise UsageError("An argument or a variable holds an API key.", "Leave it out: the gateway adds it.")
    is_direct = args.direct or bool(earlier and not words and internal.record(earlier).info.direct)
    if is_direct:
        args.network += direct.hosts(agents.account(argv))
    elif not upstream.configured():
        way = " With a subscription, give --direct." * bool(agents.of(argv).account)
        output.note(
            f"Neither ANTHROPIC_API_KEY nor OPENAI_API_KEY is set, so the agent's model calls will fail.{way}", "yellow"
        )
    if args.ref and earlier and commit:
        if args.read_only:
            raise UsageError("--from keeps the directories that its run may write in.", "Leave out --read-only.")
        made = internal.fork_for_agent(earlier, commit, args.name, running.beyond_files(ws, args), tuple(argv))
    else:
        made = internal.open_for_agent(ws, args.name, running.granted(ws, args), tuple(argv))
    try:
        internal.set_direct(made, is_direct)
        if args.live:
            internal.make_live(made)
        session = _session(made, args)
        if args.again and commit:
            session.take_home(commit)
        fate = "Each step changes your own files" if args.live else "Your own files do not change until you apply it"
        output.note(f"Recording as {made.name}. {fate}.", "dim")
        is_new = not had or os.path.basename(had[0]) != os.path.basename(argv[0])
        for path in session.start(env, args.home, settings=is_new):
            output.note(f"Left out {output.line(path)}, which holds a secret.", "dim")
    except BaseException:
        made.discard()
        raise
    return _attend(session, made, args, env)


def _session(run: Run, args: Namespace) -> Session:
    session = Session(run, 2 if args.json else 1)
    args.cleanup.callback(session.close)
    return session


def _with_its_image(ws: Workspace, earlier: Run, args: Namespace) -> Workspace:
    """An agent's home directory is a part of its system, so a run that takes one over keeps the system too."""
    start = internal.start(earlier)
    source = start.image["source"] if start.image else None
    if args.in_image or (args.image and internal.image_source(args.image) != source):
        raise UsageError(f"This keeps the system of {earlier.name}.", "Leave out --image and --in-image.")
    if args.again and source and not start.policy.paths:
        hint = f"Continue from its last step: shepherd wrap --from {earlier.name}"
        raise UsageError(f"{earlier.name} worked on its image's files, and --continue takes yours.", hint)
    args.image = source
    return internal.with_image(ws, source) if source else ws


def _last(ws: Workspace, words: Sequence[str]) -> tuple[Run, Commit]:
    """The wrapped run that was last active: of this agent, if one is named."""
    history, name = internal.history(ws), os.path.basename(words[0]) if words else None
    wrapped = [(one, agent) for one in history.records() if (agent := history.start(one).agent) and not one.info.imported]
    if not (found := [one for one, agent in wrapped if name in (None, os.path.basename(agent[0]))]):
        raise ShepherdError(f"{name or 'No agent'} has {'not ' * bool(name)}been wrapped here.", "Leave out --continue.")
    last = ws.get(max(found, key=history.store.active_at).id)
    return last, last.head


def _asked(run: Run) -> list[str]:
    return [prompt.text for prompt in run.prompts]


def _attend(session: Session, run: Run, args: Namespace, env: dict[str, str]) -> int:
    """Stay with the agent on this terminal, through each undo and redo."""
    while True:
        with closing(session):
            code = _wait(session, run)
        if not (session.is_rewound and session.interactive):
            return _report(run, args, code)
        if output.is_terminal(sys.stderr):
            sys.stderr.write("\x1b[H\x1b[2J")  # The screen shows a conversation that the agent no longer has.
        found = _bring_back(run, args, env)
        if isinstance(found, str):
            return _not_revived(run, args, found)
        session = found


def _bring_back(run: Run, args: Namespace, env: dict[str, str]) -> Session | str:
    """The agent's process as it was at the head, or else a new one that resumes. If neither can be, the reason."""
    argv, record = internal.start(run).agent, internal.record(run)
    output.note(f"Reviving the agent of {run.name} at step {run.head.step}.", "dim")
    reason: str | None = "its process had the prompt already"
    if not prompts.holds_undone_prompt(internal.history(run), record):
        session = _session(run, args)
        if (reason := session.revive()) is None:
            return session
        session.close()
    if not (agents.of(argv).resume and os.isatty(0) and os.isatty(2 if args.json else 1)):
        return str(reason)
    output.note(f"Starting it again on that step's home, as it cannot be revived: {output.line(reason)}", "dim")
    again, history = _session(run, args), internal.history(run)
    undone = [history.trace(record).to(history.store.commit(one.before)) for one in record.info.undone[-1:]]
    words = agents.again(argv, [one.text for trace in undone for one in prompts.of(history.store, trace)], resume=False)
    again.start(env, [], agents.again(words, _asked(run)), settings=run.head.step == 0)
    return again


def resume(run: Run, args: Namespace, *, paused: bool = False) -> int:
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
    found = _bring_back(run, args, {})
    return _not_revived(run, args, found) if isinstance(found, str) else _attend(found, run, args, {})


def _not_revived(run: Run, args: Namespace, reason: str) -> int:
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
    last = (["wrap", "--live", "--continue"], "continue") if code is not None and internal.record(run).info.live else last
    last = (["diff", name], "read its changes") if code is not None and workdir(run.head) else last
    render.suggest((["log", name], "see its steps, to fork or revert to any"), last)
    output.result(args, running.run_json(run) | {"exit_code": code})
    return 1 if code is None else code


def _variable(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not name or not (equals or name in os.environ):
        raise UsageError(f"--env {given}: there is no such variable.", "Give NAME=VALUE, or the name of one that is set.")
    return name, value if equals else os.environ[name]


def _program(given: str, root: str) -> str:
    """Its full path, or its path from the root if it is the project's, whose place differs between backends."""
    if (found := shutil.which(given) or shutil.which(os.path.join(root, given) if "/" in given else given)) is None:
        raise ShepherdError(f"There is no program {given}.", "Install the agent, and put it on PATH or give its full path.")
    # The sandbox shows a directory at its real path. The program's own link stays: a virtual environment's Python is one.
    path = os.path.join(os.path.realpath(os.path.dirname(found)), os.path.basename(found))
    return f".{path[len(root) :]}" if path.startswith(root + "/") else path
