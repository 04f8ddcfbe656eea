import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from servers import need_criu
from support import environment, need

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.namespaces
def test_each_command_of_the_tutorial_prints_what_its_comment_says(tmp_path):
    need(shutil.which("curl"), "curl")
    need_criu()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL))
    said = re.findall(r"  # (.*)", script)
    script = re.sub(r"(.*?) +# .*", r"echo SAID: $(\1)", script)
    done = subprocess.run(
        ["bash", "-ec", f'shepherd() {{ {sys.executable} -m shepherd "$@"; }}\n{script}'],
        cwd=tmp_path,
        env=environment(PATH=f"{os.defpath}:{os.environ['PATH']}"),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.findall("SAID: (.*)", done.stdout) == said and len(said) == 6
    assert re.search(r"^\W*4 \w{8} \$ echo Wlecome", done.stdout, re.MULTILINE)
