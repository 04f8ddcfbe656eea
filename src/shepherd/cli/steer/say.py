"""`shepherd say`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, drive, output, render, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("text", metavar="TEXT", nargs="+")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    found = running.workspace(args).get(args.run).say(common.text(" ".join(args.text), "The note"))
    about = running.run_json(found)
    going = about["status"] == "running"
    when = "will read the note before its next model call" if going else f"has the note, as step {found.head.step}"
    output.result(args, about, f"{found.name} {when}.")
    ended = ("finished",) if about["task"] else ("finished", "failed")
    if not (args.json or going) and (about["task"] or drive.is_wrapped(found)) and about["status"] not in ended:
        render.suggest((["resume", found.name], "continue it"))
