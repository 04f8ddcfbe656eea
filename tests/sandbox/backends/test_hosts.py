"""Hosts that cannot mount, made in private namespaces."""

import json
import subprocess
import sys

import pytest
from support import environment

pytestmark = [pytest.mark.namespaces, pytest.mark.slow]
HOSTS = {
    "no user namespaces": "echo 0 >/proc/sys/user/max_user_namespaces",
    "a home on an overlay": "mkdir l u w; mount -t overlay overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr here",
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_demo_works_and_names_its_backend(host, tmp_path):
    (tmp_path / "here").mkdir()
    shepherd = f"{sys.executable} -m shepherd"
    script = f"set -e; {HOSTS[host]}; cd here; export TMPDIR=$PWD XDG_CACHE_HOME=$PWD/cache\n"
    script += f"{shepherd} demo --json; {shepherd} doctor --json"
    argv = ["unshare", "--user", "--map-root-user", "--mount", "bash", "-c", script]
    done = subprocess.run(argv, cwd=tmp_path, env=environment(SHEPHERD_BACKEND=""), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    demo, doctor = map(json.loads, done.stdout.splitlines())
    assert demo["backend"] == doctor["backend"] == "copy" and "Using the copy backend" in done.stderr
    assert not doctor["checks"][0]["works"] and doctor["checks"][0]["remedy"]
