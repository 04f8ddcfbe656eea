"""`shepherd ui`."""

import os
import sys
import threading
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from shepherd.cli import common, drive, output, running


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="the run to show first (default: the newest)")
    parser.add_argument("--port", type=common.positive(int), default=0, help="default: any that is free")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    common.sandbox_options(parser)


def run(args: Namespace) -> None:
    from shepherd.ui.api import Api
    from shepherd.ui.server import Server

    ws = running.workspace(args)
    place = f"#{ws.get(args.run).id}" if args.run else ""
    server = args.cleanup.enter_context(Server(Api(ws, lambda found: found.resume(drive.model_for(found))), args.port))
    output.result(args, {"url": server.url + place}, server.url + place)
    output.note("Whoever has this address can steer your runs. Ctrl-C ends the page, and the runs that it set going.", "dim")
    has_screen = sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if has_screen and sys.stdout.isatty() and not args.no_browser:
        _open(args, server.url + place)
    with suppress(KeyboardInterrupt):
        server.serve_forever()


def _open(args: Namespace, url: str) -> None:
    """By way of a private file, since every user of this machine can read a browser's arguments."""
    import tempfile
    import webbrowser

    page = args.cleanup.enter_context(tempfile.NamedTemporaryFile("w", prefix="shepherd-", suffix=".html"))  # noqa: SIM115
    print(f'<meta http-equiv="refresh" content="0;url={url}">', file=page, flush=True)
    threading.Thread(target=webbrowser.open, args=(f"file://{page.name}",), daemon=True).start()
