"""Compile the C libraries into the wheel. Without a compiler it still works, and `doctor` says what it lacks."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Each library, its sources in the same folder, and what is lost without it.
LIBRARIES = [
    ("sandbox/kernel/rename.so", ["rename.c", "dumpable.c"], "Runs will be unable to rename some directories."),
    ("store/files/bulk.so", ["bulk.c"], "Large trees will take longer to read and write."),
]


class Shim(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        compiler = shlex.split(os.environ.get("CC", "cc"))
        for name, sources, loss in LIBRARIES:
            library = Path(self.root, "src/shepherd", name)
            try:
                subprocess.run(
                    [*compiler, "-O2", "-shared", "-fPIC", "-o", library, *map(library.with_name, sources)], check=True
                )
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"{library.name} was not built ({error}). {loss}")
                continue
            build_data["artifacts"].append(f"src/shepherd/{name}")
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["pure_python"] = False
