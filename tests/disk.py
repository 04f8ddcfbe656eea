"""Directories as plain data, to compare a run, a commit and the user's files with each other."""

import ast
import inspect
import os
import shlex
import shutil
import subprocess
import sys

from support import need

from shepherd.store import location
from shepherd.store.cache import Cache
from shepherd.trace import tree
from shepherd.trace.commit import work_tree


def listing(top, times=False):
    """Each path under `top`, with its kind, mode and content. It also runs inside sandboxes, so it stands alone."""
    import os
    import stat

    found = {}
    for directory, directories, files in os.walk(os.fsencode(top)):
        directories[:] = [name for name in directories if name != b".shepherd"]
        for name in directories + files:
            status = os.lstat(path := os.path.join(directory, name))
            kind, mode, content = stat.filemode(status.st_mode)[0].replace("-", "f"), stat.S_IMODE(status.st_mode), None
            if kind == "l":
                mode, content = 0o777, os.readlink(path)
            elif kind == "f":
                with open(path, "rb") as file:
                    content = file.read()
            if kind != "s":
                time = (status.st_mtime_ns,) if times and kind == "f" else ()
                found[os.fsdecode(os.path.relpath(path, os.fsencode(top)))] = (kind, mode, content, *time)
    return found


def seen(run, times=False):
    """What a command sees in the run."""
    result = run.sh(python(f"{inspect.getsource(listing)}\nprint(ascii(listing('.', {times})))"))
    assert result.exit_code == 0, result.stderr
    return ast.literal_eval(result.stdout)


def recorded(commit, times=False):
    """What the store holds for a commit."""
    source, found = commit._source, {}
    for path, _, entry in tree.differences(source, tree.EMPTY, work_tree(commit)):
        content = source.get(entry.id) if entry.kind in "fl" else None
        found[os.fsdecode(path)] = (
            entry.kind,
            entry.mode,
            content,
            *((entry.mtime,) if times and entry.kind == "f" else ()),
        )
    return found


def python(code):
    """A command that runs Python code."""
    return f"{shlex.quote(os.path.realpath(sys.executable))} -ISc {shlex.quote(code)}"


def bash(directory, command):
    subprocess.run(["bash", "-ec", command], cwd=directory, check=True)


def ok(run, command):
    result = run.sh(command)
    assert result.exit_code == 0, (command, result.stderr)
    return result.stdout


def paths(changes):
    return [change.path for change in changes]


def git(directory, *arguments, input=None, check=True):
    """Real Git, with none of this machine's settings."""
    program = need(shutil.which("git"), "git")
    environment = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", "GIT_CONFIG_NOSYSTEM": "1"}
    command = [program, "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    done = subprocess.run(command, cwd=directory, env=environment, input=input, capture_output=True)
    assert done.returncode == 0 or not check, done.stderr.decode(errors="replace")
    return done


def cache_of(root):
    """The directory that holds a project's caches."""
    return Cache.of(location.find(root)).directory


def committed(directory):
    git(directory, "init", "-q", "--template=")
    git(directory, "add", "-A")
    git(directory, "commit", "-qm", "first")
