"""Get what this host lacks and can have without root, which is CRIU."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shepherd.admin import criu_package, doctor
from shepherd.admin.doctor import Finding
from shepherd.errors import ShepherdError
from shepherd.sandbox.checkpoint import program
from shepherd.store import cache
from shepherd.store.files import checkout
from shepherd.store.locks import Lock


def set_up(say: Callable[[str], object]) -> Iterator[Finding]:
    """What works afterwards. `say` is told of each attempt."""
    with doctor.trial_workspace(cache.shared().parent) as ws:
        if refusal := doctor.why_no_overlay(ws):
            yield refusal
            yield Finding(doctor.MEMORY, False, "it needs the overlay backend")
            return
        yield from doctor.basics(ws)
    memory = _tried()
    if not memory.works and os.environ.get("SHEPHERD_CRIU"):
        memory = memory._replace(remedy="Unset SHEPHERD_CRIU, and run `shepherd setup` again.")
    elif not memory.works:
        say(f"{memory.detail[0].upper()}{memory.detail[1:]}.")
        try:
            memory = _fetch(say)
        except ShepherdError as error:
            memory = Finding(doctor.MEMORY, False, f"servers will be restarted instead. {error.cause}", error.hint)
    yield memory


def _tried(criu: Path | None = None) -> Finding:
    with _chosen(criu), doctor.trial_workspace(cache.shared().parent) as ws:
        return doctor.memory(ws)


@contextmanager
def _chosen(criu: Path | None) -> Iterator[None]:
    if criu:
        os.environ["SHEPHERD_CRIU"] = str(criu)
    try:
        yield
    finally:
        if criu:
            del os.environ["SHEPHERD_CRIU"]


def _fetch(say: Callable[[str], object]) -> Finding:
    """Keep the first CRIU that passes a round trip. Until then, what an earlier setup got stays in use."""
    sources, home, failures = criu_package.sources(), program.data_directory().resolve(), []
    if ":" in str(home):
        raise ShepherdError(f"CRIU cannot find its libraries in {home}, as it has a colon.", "Set XDG_DATA_HOME to another.")
    home.mkdir(parents=True, exist_ok=True)
    with Lock(home):
        try:
            for source in sources:
                say(f"Getting CRIU from {source.suite}, into {home}.")
                target = Path(tempfile.mkdtemp(prefix=f"criu-{source.suite}-", dir=home))
                try:
                    finding = _tried(criu_package.unpack(source, target))
                except ShepherdError as error:
                    finding = Finding(doctor.MEMORY, False, error.cause.rstrip("."))
                if finding.works:
                    (link := target / "link").symlink_to(target.name)
                    link.replace(home / "criu")
                    return finding
                failures.append(f"From {source.suite}: {finding.detail}.")
                say(failures[-1])
        finally:
            for old in set(home.glob("criu-*")) - {(home / "criu").resolve()}:
                with suppress(OSError):
                    checkout.remove(old)
    hint = "Check that `apt-get update` works here, or build the newest CRIU and put it on PATH."
    raise ShepherdError(f"No CRIU could be had that works here. {failures[0]}", hint)
