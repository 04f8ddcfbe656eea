"""What the verbs that act on runs share: the workspace, its grants, and handles on runs."""

from argparse import Namespace
from typing import Any

from shepherd.cli import common, output
from shepherd.cli.failures import UsageError
from shepherd.runtime import internal
from shepherd.runtime.run import Run
from shepherd.runtime.tasks.handles import Handle
from shepherd.runtime.workspace import Workspace
from shepherd.runtime.workspace import workspace as open_workspace
from shepherd.trace.commit import Commit
from shepherd.trace.grants import ReadOnly


def workspace(args: Namespace, *, warns: bool = False) -> Workspace:
    """The workspace that the options mean. It is closed when the verb ends, and Ctrl-C leaves its runs interrupted.

    Warnings are shown for a verb that may run commands, and for one that says it `warns`.
    """
    if warns or hasattr(args, "backend"):
        output.show_warnings()
    ws = open_workspace(
        args.root or common.find_root(),
        store=common.chosen_store(args),
        backend=getattr(args, "backend", None) or "auto",
        image=getattr(args, "image", None),
        unenforced=getattr(args, "unenforced", False),
    )
    internal.dispatcher(ws).session.progress = output.progress
    args.cleanup.enter_context(ws)
    return ws


def granted(ws: Workspace, args: Namespace) -> list[Handle]:
    if getattr(args, "in_image", False):
        if not args.image or args.read_only or getattr(args, "live", False):
            hint = "Give --image, and neither --read-only nor --live."
            raise UsageError("--in-image works on an image's files, and on none of yours.", hint)
        args.system = True
        return beyond_files(ws, args)
    frozen = [ws.repo(common.within(ws.root, path), ReadOnly) for path in args.read_only]
    handles: list[Handle] = [*([] if any(one.path == ws.root for one in frozen) else [ws.repo()]), *frozen]
    return [*handles, *beyond_files(ws, args)]


def beyond_files(ws: Workspace, args: Namespace) -> list[Handle]:
    """The grants of --network and --system."""
    handles: list[Handle] = []
    if hosts := [host for value in args.network for host in value.split(",")]:
        handles.append(ws.network(*("*" if host == "any" else host for host in hosts)))
    return [*handles, ws.system()] if args.system else handles


def newest(ws: Workspace) -> str:
    return common.newest(internal.history(ws))


def run_json(run: Run) -> dict[str, Any]:
    return common.record_json(internal.history(run), internal.record(run))


def locate(ws: Workspace, ref: str, *, sole: bool = False) -> tuple[Run, Commit]:
    record, commit = common.locate(internal.history(ws), ref, sole=sole)
    return ws.get(record.id), commit
