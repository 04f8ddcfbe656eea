"""`shepherd apply`."""

from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, render, running
from shepherd.history import diffs
from shepherd.runtime import internal


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("paths", metavar="PATH", nargs="*", default=[], help="only these files and directories")
    parser.add_argument("--markers", action="store_true", help="write conflicts into your files, and exit with 1")
    parser.add_argument("--commits", action="store_true", help="put the Git commits made in the run on your branch")
    parser.add_argument("--dry-run", action="store_true", help="only list what would be written")
    parser.add_argument("--all", action="store_true", help="Git-ignored files too")
    parser.add_argument("--force", action="store_true", help="also what `git stash`, `checkout` and the like did in the run")


def run(args: Namespace) -> int:
    ws = running.workspace(args, warns=True)
    found, paths = ws.get(args.run), common.paths(ws.root, args.paths) or None
    done = internal.apply(found, internal.Options(args.all, args.force, paths, args.markers, args.commits, args.dry_run))
    made, conflicts = done.changes, [one.path for one in done.conflicts]
    ignored = 0 if args.all else diffs.left_out(internal.history(found).store, found.trace[0], found.head)
    lines = [f"{'Would apply' if args.dry_run else 'Applied'} {found.name} to {output.clean(ws.root)}:"]
    lines += render.changes(made, None if args.dry_run else 50).splitlines()
    lines += [f"  commit    {output.line(subject)}" for subject in done.commits]
    lines += [f"  conflict  {render.path(path)}" for path in conflicts]
    nothing = f"Your directory has all that {found.name} changed{' there' * bool(paths)}."
    data = {"run": found.id, "changes": render.changes_json(made), "ignored": ignored}
    more = {"conflicts": conflicts, "commits": list(done.commits)}
    output.result(
        args, data | {key: value for key, value in more.items() if value}, "\n".join(lines) if lines[1:] else nothing
    )
    render.left_out(ignored)
    if made and not (args.json or args.dry_run):
        render.suggest((["unapply", found.name], "take the files back" if done.commits else "take it back"))
    return int(bool(conflicts))
