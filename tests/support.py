"""Helpers for every test."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import shepherd

SOURCE = str(Path(shepherd.__file__).parents[1])


def need(found, what):
    """A real component: CI fails without it, and a user's machine skips."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def until(condition, timeout=30):
    """Wait for something that another thread or process does."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def environment(**more):
    return os.environ | {"PYTHONPATH": SOURCE} | more


def python(code, cwd, *arguments):
    """Run code in another process, and give what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def killed_at(count, act):
    """Run `act` in a child that dies at its `count`-th change to a directory. Tells whether it got that far."""

    def die(event, _):
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink") and next(calls) == count:
            os._exit(9)

    calls = itertools.count()
    if not (child := os.fork()):
        try:
            sys.addaudithook(die)
            act()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, 9)
    return code == 9
