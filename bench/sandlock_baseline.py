"""The nearest thing to a fork in `sandlock`: a new copy-on-write sandbox on the directory as it is, and a first command."""

from __future__ import annotations

import time
from pathlib import Path

from harness import Figure, figure, took
from sandlock import BranchAction, Sandbox


def measure(root: Path, scratch: Path) -> Figure:
    def once() -> None:
        with Sandbox(
            fs_readable=["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc", "/dev"],
            fs_writable=[str(root)],
            workdir=str(root),
            cwd=str(root),
            fs_storage=str(scratch / "sandlock"),
            on_exit=BranchAction.ABORT,
        ) as sandbox:
            result = sandbox.run(["bash", "-c", "true"])
        assert result.success, result

    (scratch / "sandlock").mkdir()
    samples = []
    for _ in range(100):
        time.sleep(0.03)
        samples.append(took(once))
    return figure(samples)
