"""Other users in a run, for a user who is not root and has subordinate ids."""

import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from image_files import as_archive, docker, layer, programs
from support import environment, need

pytestmark = [
    pytest.mark.namespaces,
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can lend ids"),
]
# Root lends nobody some ids, in a mount namespace of our own.
LEND = """echo nobody:3000000:65536 >ids; mount --bind ids /etc/subuid; mount --bind ids /etc/subgid
mount --bind . /mnt; chmod 755 /mnt; mkdir /mnt/{project,home}; chown 65534:65534 /mnt/{project,home}; cd /mnt/project
unset XDG_CACHE_HOME; HOME=/mnt/home exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@" """
PROGRAM = """
import glob, os, sys, threading, shepherd as sp
from shepherd.sandbox import janitor
def out(run, command):
    result = run.sh(command, 60)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()
other, owners = "setpriv --reuid=7 --regid=8 --clear-groups", "stat -c %u:%g:%a /usr/db /usr/db/secret /usr/tool"
with sp.workspace(image=sys.argv[1] or None) as ws:
    run = ws.open(ws.repo(), ws.system())
    out(run, "mkdir -p /usr; mkdir -m 700 /usr/db; chown 7:8 /usr/db")
    out(run, ": >/usr/tool; chown 0:9 /usr/tool; chmod 2755 /usr/tool")
    out(run, f"{other} bash -c 'umask 77; echo 1 >/usr/db/secret'")
    first = run.head
    out(run, f"{other} bash -c 'echo 2 >>/usr/db/secret; exec sleep 600 </usr/db/secret' &")
    for one, text in ((run, "1\\n2"), (run.fork(), "1\\n2"), (run.fork(at=first), "1")):
        assert out(one, owners).split() == ["7:8:700", "7:8:600", "0:9:2755"]
        assert out(one, f"{other} cat /usr/db/secret") == text
        assert out(one.fork(), owners) == out(one, owners)
    assert run.fork().restored.processes == "memory"
    os.environ["SHEPHERD_CRIU"] = "off"
    assert (restarted := run.fork()).restored.processes == "restarted"
    assert out(restarted, f"stat -c %u /proc/{restarted.processes()[0].pid}") == "7"
    del os.environ["SHEPHERD_CRIU"]
    out(run, "chown 0:0 /usr/db/secret")
    assert out(run.fork(), owners).split()[1] == "0:0:600"
    threading.Timer(1, run.stop).start()  # A command that is cut off leaves files that are not the user's.
    try:
        run.sh(f"{other} bash -c ': >/usr/db/more; sleep 600'")
    except sp.ShepherdError:
        pass
    assert sys.argv[1] or out(ws.open(), "id -u") == "65534"
janitor.wait()
assert glob.glob("/mnt/home/.cache/shepherd/caches/*/overlay-*/live/*") == []
"""
BECOME = """
import sys, shepherd as sp
with sp.workspace(image=sys.argv[1]) as ws:
    result = ws.open(ws.repo(), ws.system()).sh("sudo -u ann id -u; su ann -c 'id -u'", 60)
    assert result.stdout.split() == ["1000", "1000"], result.stderr
"""


def as_nobody(directory, program, *layers):
    """Run a program, which is given an image of these layers if there are any."""
    need(shutil.which("newuidmap"), "newuidmap")
    if layers:
        as_archive(directory / "image.tar", docker(list(layers), Env=["PATH=/bin"], WorkingDir="/app"))
    argv = ["unshare", "-m", "bash", "-ec", LEND, "bash", sys.executable, "-c", program, "/mnt/image.tar" if layers else ""]
    done = subprocess.run(argv, cwd=directory, env=environment(), capture_output=True, text=True)
    if "setpriv: failed to execute" in done.stderr:
        pytest.skip("another user cannot run this Python")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("in_image", [True, False])
def test_files_and_processes_keep_their_users(tmp_path, in_image):
    servers.need_criu()
    tools = programs("bash", "sleep", "setpriv", "stat", "mkdir", "chown", "chmod", "cat", "env")
    as_nobody(tmp_path, PROGRAM, *[tools] * in_image)


def test_sudo_and_su_work_in_an_image(tmp_path):
    plugins = [
        need(glob.glob(pattern), "sudo")[0] for pattern in ("/usr/lib*/sudo/sudoers.so", "/lib/*/security/pam_permit.so")
    ]
    listing = subprocess.run(["ldd", *plugins], capture_output=True, text=True).stdout
    files = {path[1:]: Path(path).read_bytes() for path in (*plugins, *re.findall(r"(/\S+) \(0x", listing))}
    files["etc/passwd"] = b"root:x:0:0::/root:/bin/bash\nann:*:1000:1000::/tmp:/bin/bash\n"
    files["etc/group"], files["etc/sudoers"] = b"root:x:0:\nann:x:1000:\n", b"Defaults !fqdn\nroot ALL=(ALL:ALL) ALL\n"
    files["etc/pam.d/other"] = b"".join(b"%s required pam_permit.so\n" % kind for kind in (b"auth", b"account", b"session"))
    as_nobody(tmp_path, BECOME, programs("bash", "id", "sudo", "su"), layer(files))
