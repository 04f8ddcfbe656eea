"""`shepherd gc`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from shepherd.admin import maintenance
from shepherd.cli import common, output
from shepherd.store import location


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise ArgumentTypeError(f"{text!r} is not a size such as 0, 500M or 2G")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def add_arguments(parser: ArgumentParser) -> None:
    default = "as much as the history takes, at least 128 MiB, and 2 GiB more for process images"
    parser.add_argument("--cache-size", type=_size, metavar="SIZE", help=f"such as 0, 500M or 2G (default: {default})")


def run(args: Namespace) -> None:
    root = Path(args.root or common.find_root()).resolve()
    freed = maintenance.make_room(location.find(root, common.chosen_store(args)))
    history = common.history(args)
    done = maintenance.gc(history.store, args.cache_size) if history.exists else maintenance.Collected(0, 0, 0, 0)
    done = done._replace(freed=done.freed + freed)
    text = (
        f"Freed {output.size(done.freed)}, with {output.count(done.objects, 'object')}. "
        f"History takes {output.size(done.history)}, and caches {output.size(done.caches)}."
    )
    output.result(args, done._asdict(), text if history.exists else f"There is no store in {output.clean(history.root)}.")
