"""Show what a run's background processes have written."""

import sys
import time
from argparse import ArgumentParser, Namespace

from shepherd.cli import output, running
from shepherd.errors import ShepherdError
from shepherd.sandbox.checkpoint.processes import Output


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="default: the newest run")
    parser.add_argument("pid", nargs="?", type=int, metavar="PID", help="only this process, as `shepherd ps` numbers it")
    parser.add_argument("-f", "--follow", action="store_true", help="keep showing more until Ctrl-C")


def run(args: Namespace) -> None:
    ws = running.workspace(args)
    chosen = ws.get(args.run or running.newest(ws))
    if args.pid is not None:
        known = {one.pid for one in chosen.processes()}.union(*(log.writers for log in chosen.logs()))
        if args.pid not in known:
            raise ShepherdError(f"{chosen.name} has no process {args.pid}.", f"`shepherd ps {chosen.name}` lists them.")
    shown: dict[str, int] = {}
    last = None
    while True:
        logs = [log for log in chosen.logs() if args.pid in (None, *log.writers)]
        fresh = []
        for log in logs:
            if (more := log.size - shown.get(log.id, 0)) > 0:
                fresh.append(log._replace(text=log.text[-more:]))
            shown[log.id] = log.size
        if args.json and (fresh or not args.follow):
            output.print_json([log._asdict() | {"text": log.text.decode(errors="replace")} for log in fresh])
        for log in () if args.json else fresh:
            if log.id != last and (len(logs) > 1 or args.follow):
                output.note(_title(log), "dim")
            output.write(log.text, sys.stdout if log.stream == "stdout" else sys.stderr)
            last = log.id
        if not args.follow:
            if not (logs or args.json):
                output.note(
                    "There is no output. What a command wrote before it returned is in its step: see `shepherd show`."
                )
            return
        time.sleep(0.25)


def _title(log: Output) -> str:
    names = [f"{pid} {' '.join(argv)}" for pid, argv in log.writers.items()]
    return f"== {output.line(names[0] if names else 'ended', 70)} ({log.stream})"
