"""`shepherd resume`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import drive, output, render, running
from shepherd.errors import ShepherdError
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    drive.options(parser)


def run(args: Namespace) -> int | None:
    found = running.workspace(args).get(args.run)
    drive.check_options(found, args)
    if drive.is_wrapped(found):
        return drive.resume(found, args, found.head.step)
    if found.status == "finished":
        hint = f"`shepherd say {found.name} TEXT` gives it more to do, and `shepherd fork {found.name}@STEP` tries again."
        raise ShepherdError(f"The run {found.name} has finished.", hint)
    if args.model or args.approve or args.unguarded or not internal.dispatcher(found).is_driven(found.id):
        return drive.resume(found, args, found.head.step)
    found.resume()
    output.result(args, running.run_json(found), f"{found.name} continues, in the process that drives it.")
    if not args.json:
        render.suggest((["log", found.name, "--follow"], "watch it"))
    return None
