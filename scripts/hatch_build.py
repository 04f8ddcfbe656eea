"""Compile the preloaded library into the wheel. Without a compiler it still works, and `doctor` says what it lacks."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Shim(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            return
        source = Path(self.root, "src/shepherd/sandbox/kernel/rename.c")
        sources = [source, source.with_name("dumpable.c")]
        compiler = shlex.split(os.environ.get("CC", "cc"))
        try:
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-o", source.with_suffix(".so"), *sources], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"rename.so was not built ({error}). Runs will be unable to rename some directories.")
            return
        build_data["artifacts"].append("src/shepherd/sandbox/kernel/rename.so")
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["pure_python"] = False
