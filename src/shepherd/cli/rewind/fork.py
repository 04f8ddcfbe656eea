"""`shepherd fork`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, drive, output, render, running
from shepherd.cli.failures import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="the last step to keep, as in RUN@8")
    parser.add_argument("--name", help="the fork's name")
    parser.add_argument("--say", metavar="TEXT", help="a note for the agent, before it continues")
    parser.add_argument("--paused", action="store_true", help="only make the fork")
    common.grant_options(parser, more=True)
    drive.options(parser)


def run(args: Namespace) -> int | None:
    if args.say is not None and not common.text(args.say, "The note").strip():
        raise UsageError("The note is empty.", "Give --say some text.")
    if args.paused and (args.model or args.approve or args.unguarded):
        raise UsageError("--model, --approve and --unguarded are for a fork that continues.", "Give them to `resume`.")
    source, commit = running.locate(ws := running.workspace(args), args.ref)
    drive.check_options(source, args)
    fork = source.fork(commit, args.name, grant=running.beyond_files(ws, args))
    output.note(f"Forked {source.name} after step {commit.step}, as {fork.name}.")
    if args.say:
        fork.say(args.say)
    if drive.is_wrapped(fork) or (fork.status == "paused" and not args.paused):
        return drive.resume(fork, args, commit.step)
    output.result(args, running.run_json(fork), fork.name)
    if not args.json:
        render.suggest((["resume" if fork.status == "paused" else "shell", fork.name], "continue from there"))
    return None
