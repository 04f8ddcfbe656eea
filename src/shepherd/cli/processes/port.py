"""Open one of a run's ports on this machine's loopback."""

import time
from argparse import ArgumentParser, Namespace

from shepherd.cli import common, output, running
from shepherd.cli.failures import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("port", nargs="?", type=int, metavar="PORT", help="default: the one that the run listens on")
    parser.add_argument("--local", type=int, default=0, metavar="PORT", help="the port here; default: any free one")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    chosen = running.workspace(args).get(args.run)
    ports = sorted({port for one in chosen.processes() for port in one.ports})
    if args.port is None and len(ports) != 1:
        cause = f"{chosen.name} listens on {', '.join(map(str, ports)) or 'no port'}."
        raise UsageError(cause, f"Name one: shepherd port {chosen.name} PORT")
    inside = ports[0] if args.port is None else args.port
    with chosen.forward(inside, args.local) as forward:
        output.result(args, {"port": inside, "local": forward.port}, f"http://127.0.0.1:{forward.port}")
        idle = "" if inside in ports else ", where nothing listens yet"
        output.note(f"That leads to port {inside} of {output.clean(chosen.name)}{idle}. Ctrl-C closes it.")
        try:
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            pass
