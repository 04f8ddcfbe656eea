"""`shepherd check`."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from shepherd.admin import maintenance
from shepherd.cli import common, output
from shepherd.store.check import Damage, Findings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="also read every object, and compare it with its hash")
    parser.add_argument("--repair", action="store_true", help="--full; then fix from copies on disk, and rebuild caches")


def run(args: Namespace) -> int:
    history, fixed = common.history(args), 0
    if not history.exists:
        output.result(
            args, {"ok": True, "mended": 0, **asdict(Findings())}, f"There is no store in {output.clean(history.root)}."
        )
        return 0
    if args.repair:
        fixed, found = maintenance.repair(history.store, history.root, output.progress)
    else:
        found = maintenance.check(history.store, args.full, output.progress)
    lines = [f"Fixed {output.count(fixed, 'fault')}."] * bool(fixed)
    lines += [f"Dropped {output.count(found.dropped, 'damaged cache')}. No run is affected."] * bool(found.dropped)
    lines += [*map(_damage, found.damage), *_verdict(found, args)]
    output.result(args, {"ok": not found.damage, "mended": fixed, **asdict(found)}, "\n".join(lines))
    return int(bool(found.damage))


def _damage(damage: Damage) -> str:
    lines = [f"{output.paint('damaged:', 'bold red')} {output.line(damage.what)}"]
    if damage.path:
        lines.append(f"  file: {output.line(damage.path.removeprefix('work/'))}")
    if damage.runs:
        lines.append(f"  runs: {output.line(', '.join(damage.runs), 200)}")
    return "\n".join(lines)


def _verdict(found: Findings, args: Namespace) -> list[str]:
    if found.damage and args.repair:
        return ["No good copy was found. Restore the store from a backup, or discard those runs and run `shepherd gc`."]
    if found.damage:
        return ["`shepherd check --repair` fixes what it can from your files and the caches."]
    counts = f"{output.count(found.runs, 'run')}, {output.count(found.commits, 'commit')}"
    depth = "every hash matches" if args.full or args.repair else "add --full to read every byte"
    lines = [f"{output.paint('No damage', 'green')} in {counts} and {output.count(found.objects, 'object')}; {depth}."]
    if found.unneeded or found.stray:
        lines.append(f"{output.count(found.unneeded + found.stray, 'harmless leftover')}, for `shepherd gc` to free.")
    return lines
