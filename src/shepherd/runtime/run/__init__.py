"""`Run`: one branch of the trace. Each module here has one group of its verbs."""

from shepherd.runtime.run.awaiting import Awaiting
from shepherd.runtime.run.daily import Daily
from shepherd.runtime.run.processes import Processes
from shepherd.runtime.tasks.signature import Signature


class Run(Awaiting, Daily, Processes):
    """A handle on a stored run. It works from any process, and after its workspace has closed."""


def in_body(run: str, name: str, writable: bool, signature: Signature | None = None) -> Run:
    return Run(None, run, signature)._granted(writable, name)
