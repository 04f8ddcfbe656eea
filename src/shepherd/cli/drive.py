"""Driving a task in the foreground, which `run`, `fork` and `resume` all come to."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext

from shepherd.cli import approve, common, output, render, running
from shepherd.cli.failures import UsageError
from shepherd.cli.start import demo_project
from shepherd.cli.watch import Watcher
from shepherd.errors import ShepherdError
from shepherd.history import reports
from shepherd.models import Model, name_of
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.trace import summary
from shepherd.trace.commit import workdir


def options(parser: ArgumentParser) -> None:
    """For a verb that resumes a stored run."""
    parser.add_argument("--model", metavar="MODEL", help="continue with another model")
    parser.add_argument("--approve", action="store_true", help="show the diff of each write, and ask before it lands")
    parser.add_argument("--unguarded", action="store_true", help="continue without the handlers that the run was made with")
    common.sandbox_options(parser)


def model_for(run: Run) -> Model | None:
    """The one model that is no provider's and that can be found by its name."""
    if internal.record(run).info.model != demo_project.MODEL:
        return None
    return demo_project.model()


def is_wrapped(run: Run) -> bool:
    return bool(internal.start(run).agent)


def check_options(run: Run, args: Namespace) -> None:
    """Refuse those of `options` that `run` or a fork of it cannot continue with, before anything is made."""
    if (args.model or args.approve or args.unguarded) and internal.start(run).task is None:
        what, why = "a run with no task", "You make its steps, with `exec` or `shell`."
        if is_wrapped(run):
            what, why = "a wrapped run", "Its agent chooses its own model and tools."
        raise UsageError(f"--model, --approve and --unguarded are not for {what}.", f"Leave them out. {why}")
    if args.model:
        name_of(args.model)


def resume(run: Run, args: Namespace, since: int) -> int | None:
    if is_wrapped(run):
        from shepherd.cli.start import wrap  # It loads an HTTP client, which no other run needs.

        return wrap.resume(run, args, paused=getattr(args, "paused", False))
    output.keep_stdout_for_json(args)
    asks = args.approve or (approve.NAME in internal.record(run).info.handlers and not args.unguarded)
    model = args.model or model_for(run)
    return foreground(args, lambda: run.resume(model, unguarded=args.unguarded), since, asks=asks)


def foreground(args: Namespace, begin: Callable[[], Run], since: int, *, asks: bool) -> int:
    """Show the steps of the run that `begin` sets going, and then how it ended."""
    person = approve.Person() if asks else None
    with person.installed() if person else nullcontext():
        run = begin()
    try:
        watcher = Watcher(internal.history(run), run.id, since)
        if person:
            person.attend(run, watcher)
        watcher.follow(lambda: _is_going(run))
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Every step that had ended is kept. `shepherd resume {run.name}` continues.") from None
    return report(run, args)


def _is_going(run: Run) -> bool:
    """A run that was paused or reverted from elsewhere waits here to be resumed."""
    return (status := run.status) == "running" or (status == "paused" and internal.dispatcher(run).local(run.id) is not None)


def report(run: Run, args: Namespace) -> int:
    about, changed = running.run_json(run), run.changes()
    if args.json:
        output.print_json(about | {"changes": render.changes_json(changed)})
        return int(about["status"] != "finished")
    output.note(f"\n{render.headline(about, sys.stderr)}")
    facts = [
        fact for fact in reports.facts(internal.history(run), internal.record(run)) if fact[0] not in ("result", "error")
    ]
    output.note(render.facts(facts, sys.stderr))
    if about["result"] is not None:
        if sys.stdout.isatty():
            output.note("")
        output.result(args, None, output.clean(summary.text_of(about["result"])))
    if changed:
        is_live = internal.record(run).info.live
        output.note(
            f"\nIt changed {output.count(len(changed), 'file')}, in {'your directory' if is_live else 'its own copy'}:"
        )
        output.note(render.changes(changed, 12, sys.stderr) + "\n")
        last = (["undo", run.name], "take them back") if is_live else (["apply", run.name], "take them into your directory")
        render.suggest((["diff", run.name], "read the changes"), *[last] * (not workdir(run.head)))
    if about["status"] != "finished":
        error = run.error or ShepherdError(f"The run {run.name} was {about['status']}.")
        output.note("")
        output.error(error.cause, error.hint)
        render.suggest((["resume", run.name], f"continue from step {about['step']}"))
    return int(about["status"] != "finished")
