"""Ctrl-Z under `wrap`, in a real shell with job control."""

import os
import select
import subprocess
import sys

import pytest
from support import environment, until

AGENT = """echo ready$((1)); read a; echo "got $a"
kill -STOP $$; echo woke$((2)); kill -TSTP 0; echo woke$((3)); read b; exit 7"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the agent leads a session, which Ctrl-Z does not stop")
def test_the_shell_comes_back_and_fg_goes_on(ws):
    ours, theirs = os.openpty()
    env = environment(SHEPHERD_BACKEND=ws.backend, PS1="prompt> ", AGENT=AGENT, TERM="dumb", HISTFILE="/dev/null")
    argv = ["setsid", "--ctty", "bash", "--norc", "-i"]
    shell, seen = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, cwd=ws.root, env=env), bytearray()

    def answer(keys, wanted):
        def has_come():
            seen.extend(os.read(ours, 1 << 16) if select.select([ours], [], [], 0.1)[0] else b"")
            return wanted.encode() in seen

        os.write(ours, keys.encode())
        until(has_come, 60)
        del seen[: seen.index(wanted.encode()) + len(wanted)]

    try:
        answer(f'{sys.executable} -m shepherd wrap -- bash -c "$AGENT"\n', "ready1")
        answer("\x1a", "Stopped")
        answer("echo mine$((1 + 1))\n", "mine2")
        answer("fg\n", "$AGENT")
        answer("typed\n", "got typed")
        answer("", "Stopped")
        answer("fg\n", "woke2")
        answer("", "Stopped")
        answer("fg\n", "woke3")
        answer("\n", "prompt> ")
        answer("echo code $?\n", "code 7")
    finally:
        os.close(ours)
        os.close(theirs)
        shell.wait(60)
