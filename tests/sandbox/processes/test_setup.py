"""`shepherd setup`, for a user who has no CRIU."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import environment, need

pytestmark = [pytest.mark.namespaces, pytest.mark.slow]


@pytest.fixture
def shepherd(root, tmp_path):
    """The command, with a PATH that has no CRIU and an empty data directory."""
    if any(os.path.exists(f"{place}/criu") for place in ("/usr/bin", "/usr/sbin", "/usr/local/sbin")):
        pytest.skip("the system has a CRIU")
    need(shutil.which("apt-get"), "Debian or Ubuntu")
    path = f"{tmp_path}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    env = environment(PATH=path, XDG_DATA_HOME=str(tmp_path / "da ta"), SHEPHERD_CRIU="", SHEPHERD_BACKEND="")

    def run(*words, code=0, **more):
        done = subprocess.run(
            [sys.executable, "-m", "shepherd", *words], cwd=root, env=env | more, capture_output=True, text=True
        )
        assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
        return done

    return run


def test_the_first_process_with_no_criu_says_what_to_type(shepherd):
    shepherd("open", "--name", "a")
    assert ["shepherd setup" in shepherd("exec", "a", "--", "sleep 600 &").stderr for _ in range(2)] == [True, False]
    assert "Restarted" in shepherd("ps", "a").stderr


def test_a_criu_that_fails_is_named_and_replaced(shepherd, tmp_path):
    (tmp_path / "bin").mkdir()
    code = '#include <stdio.h>\nint main() { puts("Version: 3.0"); return 1; }'
    subprocess.run(
        [need(shutil.which("cc"), "a C compiler"), "-xc", "-", "-o", tmp_path / "bin/criu"], input=code.encode(), check=True
    )
    (tmp_path / "empty").mkdir()
    failed = shepherd("setup", code=1, DEBIAN_MIRROR=(tmp_path / "empty").as_uri())
    assert "CRIU 3.0" in failed.stderr and "will restart their servers" in failed.stdout
    assert os.listdir(tmp_path / "da ta/shepherd") == []
    assert json.loads(shepherd("setup", "--json").stdout)["memory"]
    assert "Getting" not in shepherd("setup").stderr
    assert json.loads(shepherd("demo", "--json", tmp_path / "demo").stdout)["remembered"]
