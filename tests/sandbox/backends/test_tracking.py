"""Beside a server, a step scans only where the kernel heard something. It must find what a full scan finds."""

import random
import shlex

import pytest
from disk import ok, python

from shepherd.sandbox.kernel import fanotify
from shepherd.sandbox.overlay import mounted
from shepherd.store.files import native
from shepherd.store.files.scan import Scanner
from shepherd.store.objects import Batch
from shepherd.trace import tree
from shepherd.trace.commit import state

pytestmark = pytest.mark.namespaces
needs_tracking = pytest.mark.skipif(not fanotify.sees_through_overlays(), reason="this kernel scans in full")

# It runs each line that it is sent, and keeps files open and mapped between steps.
SERVER = """
import ctypes, mmap, os, shutil
held, maps = [], []

def splice(fd, data):
    reader, writer = os.pipe()
    os.write(writer, data)
    os.splice(reader, fd, len(data), offset_dst=0)

def write(path, mode, data):
    with open(path, mode) as file:
        file.write(data)

def map_(path):
    with open(path, "r+b") as file:
        os.close(copy := os.dup(0))
        maps.append(mmap.mmap(file.fileno(), 0))
        os.dup2(0, copy)  # Python keeps a descriptor for each mapping, and other programs need not.

def protect(mapping, how):
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, how)

def map_guarded(path):
    fd = os.open(path, os.O_RDWR)
    maps.append(mmap.mmap(fd, 0))
    os.closerange(fd, fd + 2)  # Python's copy too.
    protect(maps[0], mmap.PROT_READ)

def write_guarded(data):
    protect(maps[0], mmap.PROT_WRITE)
    maps[0][: len(data)] = data
    protect(maps[0], mmap.PROT_READ)

def flood(directory):
    for _ in range(int(open("/proc/sys/fs/fanotify/max_queued_events").read()) // len(os.listdir(directory)) + 2):
        if not os.fork():  # The kernel merges the events of one process.
            for name in os.listdir(directory):
                os.utime(f"{directory}/{name}")
            os._exit(0)
        os.wait()

while True:
    for line in open("/tmp/in").read().splitlines():
        try:
            exec(line)
        except (OSError, ValueError, IndexError):
            pass
    open("/tmp/out", "w").close()
"""
DIRECTORIES = ["src", "a", "b", "a/c", "b/c", "a/c/d"]
CHANGES = [
    "write({file}, 'wb', {data})",
    "write({file}, 'ab', {data})",
    "write({file}, 'r+b', {data})",
    "os.truncate({file}, 2)",
    "os.unlink({file})",
    "os.rename({file}, {other})",
    "os.link({file}, {other})",
    "os.link({file}, {other})",
    "os.symlink({data}, {file})",
    "os.chmod({file}, {mode})",
    "os.utime({file}, ns=(1, {time}), follow_symlinks=False)",
    "os.makedirs({directory})",
    "os.path.exists({elsewhere}) or os.rename({directory}, {elsewhere})",
    "os.rename({directory}, 'aside'); shutil.rmtree({elsewhere}, True); os.rename('aside', {elsewhere})",
    "shutil.rmtree({directory}); os.mkdir({directory})",
    "shutil.rmtree('aside')",
    "os.chmod({directory}, {mode} | 0o700)",
    "os.utime({directory}, ns=(1, {time}))",
    "os.system('touch -cm ' + {directory})",
    "map_({file})",
    "maps[-1][:1] = {data}[:1]",
    "maps[0][:1] = {data}[:1]",
    "maps.pop(0).close()",
    "held.append(os.open({file}, os.O_WRONLY))",
    "splice(held[-1], {data})",
    "os.write(held[0], {data})",
    "os.close(held.pop(0))",
]


@pytest.fixture
def run(ws, monkeypatch):
    monkeypatch.setenv("SHEPHERD_CRIU", "off")
    monkeypatch.setattr(mounted, "TRACK_AT", 1)
    run = ws.open()
    ok(run, f"mkdir -p {' '.join(DIRECTORIES)}; for d in {' '.join(DIRECTORIES)}; do echo 123 | tee $d/x >$d/y; done")
    ok(run, f"mkfifo /tmp/in /tmp/out; {python(SERVER)} &")
    ok(run, "true")
    return run


def send(run, *lines):
    ok(run, f"printf '%s\\n' {shlex.join(lines)} >/tmp/in; cat /tmp/out")


def differences_from_a_full_scan(ws, run):
    live = ws._dispatcher.local(run.id).recorder.sandbox._mounted
    with Batch(ws._history.store.objects) as batch:
        beneath = tree.inside(tree.child(batch, live.stack[-1].tree, b"work"))
        full = Scanner(f"{live.scratch}/upper/work", layer=True).scan(batch, beneath)
        found = tree.child(batch, state(run.head).tree, b"work")
        return [] if full == found else [full, found, *tree.differences(batch, full.id, found.id)]


def a_change(rng):
    def file():
        return repr(f"{rng.choice(DIRECTORIES)}/{rng.choice('xyz')}")

    return rng.choice(CHANGES).format(
        file=file(),
        other=file(),
        directory=repr(rng.choice(DIRECTORIES)),
        elsewhere=repr(rng.choice(DIRECTORIES)),
        data=rng.randbytes(2).hex().encode(),
        mode=rng.choice([0o600, 0o644, 0o755]),
        time=rng.randrange(10**18),
    )


@pytest.mark.parametrize("seed", range(4))
def test_tracking_finds_what_a_full_scan_finds(ws, run, seed):
    rng = random.Random(seed)
    for _ in range(60):
        send(run, *(lines := [a_change(rng) for _ in range(rng.randint(1, 5))]))
        assert not differences_from_a_full_scan(ws, run), lines


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(
    ("begin", "change"),
    [
        ("map_('a/c/x')", "maps[0][:3] = b'new'"),
        ("map_guarded('a/c/x')", "write_guarded(b'new')"),
        ("held.append(os.open('a/c/x', os.O_WRONLY))", "splice(held[0], b'new')"),
    ],
)
def test_a_write_that_the_kernel_does_not_report_is_committed(run, begin, change, linked):
    send(run, "os.link('a/c/x', 'b/link')" if linked else "pass", begin)
    send(run, "pass")
    send(run, change)
    assert run.read("a/c/x") == run.read("b/link" if linked else "a/c/x") == b"new\n"


@needs_tracking
def test_a_change_whose_event_was_lost_is_committed(ws, run, monkeypatch):
    ok(run, "mkdir many; cd many; touch {1..500}; cd ..")
    masks, events = [], fanotify.Listener.events
    monkeypatch.setattr(fanotify.Listener, "events", lambda self: [masks.append(one[0]) or one for one in events(self)])
    send(run, "flood('many')", "write('b/c/x', 'r+b', b'new')")
    assert fanotify.OVERFLOW in masks
    assert run.read("b/c/x") == b"new\n" and not differences_from_a_full_scan(ws, run)


def test_a_file_that_cannot_be_marked_is_scanned_every_time(run, monkeypatch):
    def refuse(*_, directory):
        raise OSError(28, "No marks are left")

    with monkeypatch.context() as patch:
        patch.setattr(fanotify.Listener, "mark", refuse)
        ok(run, "echo old >b/c/late")
    ok(run, "echo new >>b/c/late")
    assert run.read("b/c/late") == b"old\nnew\n"


@needs_tracking
def test_a_step_lists_only_the_way_to_what_changed(run, monkeypatch):
    listed, survey = [], native.survey
    monkeypatch.setattr(native, "survey", lambda path: listed.append(path) or survey(path))
    ok(run, "echo more >>b/c/x")
    assert [path.partition(b"upper/work")[2] for path in listed if b"upper/work" in path] == [b"", b"/b", b"/b/c"]
