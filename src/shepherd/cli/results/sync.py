"""`shepherd sync`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--markers", action="store_true", help="write conflicts into the run's files, for the agent")
    common.sandbox_options(parser)


def run(args: Namespace) -> int:
    found = running.workspace(args).get(args.run)
    commit, conflicts = internal.sync(found, args.markers)
    made = [one for one in commit.changes if ".git" not in one.path.split("/")] if commit else []
    data = {"run": found.id, "step": commit and commit.step, "changes": render.changes_json(made)}
    text = f"{found.name} has all that you changed."
    if commit:
        text = (
            f"Merged your changes into {found.name}, as step {commit.step}:\n{render.changes(made, 50) or '  Git commits'}"
        )
    output.result(args, data | {"conflicts": [path for path, _ in conflicts]}, text)
    for _, description in conflicts:
        output.note(f"Marked in the run: {output.line(description)}", "yellow")
    return int(bool(conflicts))
