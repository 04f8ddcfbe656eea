"""A private system root."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
from disk import cache_of
from support import need
from wheels import WHEEL, wheel

from shepherd import GitRepo, System, task

pytestmark = [pytest.mark.namespaces, pytest.mark.slow]


def test_packages_are_in_later_forks_and_never_on_the_host(ws, root, tmp_path, monkeypatch):
    need(shutil.which("dpkg-deb") and importlib.util.find_spec("pip"), "dpkg and pip")
    files = {
        "DEBIAN/control": "Package: shepherd-sample\nVersion: 1\nArchitecture: all\nMaintainer: t\nDescription: t\n",
        "DEBIAN/postinst": "#!/bin/sh\necho configured >/etc/shepherd-sample\n",
        "usr/bin/shepherd-sample": "#!/bin/sh\ncat /etc/shepherd-sample\n",
    }
    for name, text in files.items():
        (path := tmp_path / "deb" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    subprocess.run(
        ["dpkg-deb", "--root-owner-group", "-b", tmp_path / "deb", root / "a.deb"], check=True, capture_output=True
    )
    (root / WHEEL).write_bytes(wheel())
    pip = f"{sys.executable} -m pip install --no-index --no-user --break-system-packages {WHEEL}"
    look = f"{sys.executable} -c 'import shepherd_sample'; shepherd-sample; dpkg-query -W shepherd-sample"

    monkeypatch.setenv("PATH", "/usr/bin:/bin")  # As an ordinary user's, with no sbin.
    run = ws.open(ws.system())
    for command in (pip, "dpkg -i a.deb", "dpkg -P shepherd-sample"):
        result = run.sh(command)
        assert result.exit_code == 0, result.stderr
    assert run.sh("apt-config dump APT::Sandbox::User").stdout == 'APT::Sandbox::User "root";\n'
    seen = [run.fork(at=step).sh(look).stdout for step in range(4)]
    assert seen == ["", "installed\n", "installed\nconfigured\nshepherd-sample\t1\n", "installed\n"]

    ws.close()
    subprocess.run(["rm", "-rf", "--one-file-system", *cache_of(root).glob("*/anchors")], check=True)
    assert run.revert(2).sh(look).stdout == seen[2]  # From the store alone.
    assert run.apply() == []
    assert subprocess.run(look, shell=True, capture_output=True, text=True).stdout == ""
    assert not os.path.exists("/etc/shepherd-sample")


@task
def without(repo: GitRepo) -> str:
    return repo.sh("touch /usr/b || touch /etc/b || touch /b; ls /usr/a; grep CapEff /proc/self/status").stdout + str(
        repo.sh("ls /usr/b /etc/b /b").stdout
    )


@task
def within(repo: GitRepo, system: System) -> str:
    repo.sh("touch /usr/a")
    assert os.path.exists("/usr/a")
    return without(repo)


def test_a_nested_task_without_the_grant_cannot_change_the_system(ws):
    assert within(ws.repo(), ws.system()) == f"/usr/a\nCapEff:\t{'0' * 16}\n"
