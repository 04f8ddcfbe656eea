"""`shepherd export`."""

import json
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output
from shepherd.cli.failures import UsageError
from shepherd.history.trace import Trace
from shepherd.store.worktree import git_export
from shepherd.trace import export, summary
from shepherd.trace.commit import Commit

_GOES_WITH = {"all": "git", "force": "git", "ref": "git", "repo": "ref", "since": "bundle", "endpoint": "otlp"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    form = parser.add_mutually_exclusive_group(required=True)
    form.add_argument("--git", metavar="BRANCH", help="a new branch, with a commit for each step that changed files")
    form.add_argument("--bundle", metavar="FILE", help="one file that `shepherd import` takes")
    form.add_argument("--jsonl", action="store_true", help="the events, one on each line of standard output")
    form.add_argument("--atif", action="store_true", help="a trajectory in Harbor's format, to standard output")
    form.add_argument("--otlp", action="store_true", help="OpenTelemetry spans, as JSON to standard output")
    parser.add_argument("--endpoint", metavar="URL", help="with --otlp: send them to this collector instead")
    parser.add_argument("--all", action="store_true", help="with --git: Git-ignored files too")
    parser.add_argument("--ref", help="with --git: in place of the steps, a branch or a stash that Git made in the run")
    parser.add_argument("--repo", metavar="DIR", help="with --ref: of this submodule or other repository in the workspace")
    parser.add_argument("--force", action="store_true", help="with --git: also what `git stash` and the like did in the run")
    parser.add_argument(
        "--since", action="append", default=[], metavar="REF", help="with --bundle: leave out what the receiver has"
    )


def run(args: Namespace) -> None:
    for flag, needs in _GOES_WITH.items():
        if getattr(args, flag) and getattr(args, needs) in (None, False):
            raise UsageError(f"--{flag} goes with --{needs}.", "See `shepherd export --help`.")
    output.show_warnings()
    history = common.history(args)
    if args.ref:
        steps = Trace(history.store, history.commit(args.run))
        oid = git_export.fetch(history.store, history.root, steps, args.git, args.ref, args.repo or ".")
        text = f"Fetched {output.clean(args.ref)} as the new branch {output.clean(args.git)}."
        output.result(args, {"branch": args.git, "head": oid}, text)
        return
    found = history.record(args.run)
    if args.jsonl:
        trace, about = history.trace(found), common.record_json(history, found)
        print(json.dumps({"event": "run", "schema": export.SCHEMA, **about}))
        for event in export.events(trace):
            print(json.dumps(event))
    elif args.atif:
        from shepherd.integrations import atif

        print(json.dumps(atif.trajectory(history, found), indent=2))
    elif args.otlp:
        from shepherd.integrations import otlp

        spans = otlp.spans(history, found)
        if args.endpoint is None:
            print(json.dumps(otlp.as_json(spans)))
        else:
            otlp.send(spans, args.endpoint)
            output.result(args, {"spans": len(spans)}, f"Sent {output.count(len(spans), 'span')}.")
    elif args.bundle is not None:
        from shepherd.cli import running  # The other forms need no runtime.

        sent = running.workspace(args).get(found.id).export(args.bundle, since=args.since)
        text = f"Wrote {found.name} to {output.clean(args.bundle)} ({output.size(sent.size)})."
        output.result(args, {"file": args.bundle, **sent._asdict()}, text)
    else:

        def message(commit: Commit) -> str:
            output.progress("Exporting steps", commit.step)
            return _message(found.name, commit)

        made = git_export.export(history.store, history.root, history.trace(found), args.git, message, args.all, args.force)
        text = f"Wrote {output.count(len(made), 'commit')} to the new branch {output.clean(args.git)}."
        output.result(args, {"branch": args.git, "commits": [{"step": step, "id": oid} for step, oid in made.items()]}, text)


def _message(run: str, commit: Commit) -> str:
    brief = summary.brief(commit)
    whole = f"{brief.label} {brief.title}" if commit.step else "The uncommitted changes that the run began from"
    subject = output.line(whole, 72)
    body = "" if subject == whole else f"{output.clean(whole[:4000])}\n\n"
    return f"{subject}\n\n{body}Shepherd-Step: {run}@{commit.step}\nShepherd-Commit: {commit.id}\n"
