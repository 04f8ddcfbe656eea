"""Images hold only the pages that changed, stay within their budget, and still give back every byte."""

import ctypes
import mmap
import os
import random
import shlex
import sys
import time

import pytest
import servers

from shepherd.sandbox.checkpoint.images import why_no_memory
from shepherd.sandbox.kernel import memory

pytestmark = pytest.mark.namespaces

# It does the Python that it is sent, and replies with a checksum of each of its regions of memory.
SERVER = """
import ctypes, mmap, os, random, signal, sys, zlib
P, rng, libc = mmap.PAGESIZE, random.Random(0), ctypes.CDLL(None)
def region(pages, flags=mmap.MAP_PRIVATE, fd=-1):
    made = mmap.mmap(fd, pages * P, flags)
    made[: len(made) // (1 if fd < 0 else 2)] = rng.randbytes(len(made) // (1 if fd < 0 else 2))
    return made
def write(one, pages):
    for page in rng.sample(range(len(one) // P), pages):
        one[page * P + rng.randrange(P)] ^= 1
def protect(one, how):
    libc.mprotect(ctypes.byref(ctypes.c_char.from_buffer(one)), len(one), how)
def rotate(one, size=2**21):
    start = -(-ctypes.addressof(ctypes.c_char.from_buffer(one)) // size) * size
    for old, new in ((0, 2), (1, 0), (2, 1)):
        assert libc.mremap(*map(ctypes.c_long, (start + old * size, size, size, 3, start + new * size))) != -1
    libc.mmap(*map(ctypes.c_long, (start + 2 * size, size, 3, mmap.MAP_PRIVATE | mmap.MAP_ANON | 0x10, -1, 0)))
heap, tables = region(int(18e6) // P), region(2**23 // P)
regions, hidden, children = [heap, tables], [], []
while True:
    for line in open("in").read().splitlines():
        for one in hidden:
            protect(one, 3)
        exec(line)
    sums = [zlib.crc32(one) for one in regions]
    for one in hidden:
        protect(one, 0)
    with open("out", "w") as out:
        out.write(str(sums))
"""
CHANGES = [
    "write(heap, 300)",
    "write(heap, 3000)",
    "heap.madvise(mmap.MADV_DONTNEED, rng.randrange(4000) * P, 300 * P)",
    "heap.resize(len(heap) + 700 * P)",
    "regions.append(region(200))",
    "regions.append(region(200, mmap.MAP_SHARED))",
    "regions.append(region(8, fd=os.open(sys.executable, 0)))",
    "fd = os.memfd_create('m'); os.truncate(fd, 50 * P); regions.append(region(50, mmap.MAP_SHARED, fd))",
    "regions.append(region(20)); hidden.append(regions[-1])",
    "rotate(tables)",
    "regions[2:] = [one for one in regions[2:] if one in hidden or rng.random() < 0.5]",
    "children.append(os.fork() or signal.pause())",
    "while children: os.kill(children[-1], 9); os.waitpid(children.pop(), 0)",
    "os.readv(os.open('README', 0), [memoryview(heap)[rng.randrange(4000) * P :]])",
]


@pytest.fixture
def run(ws):
    servers.need_criu()
    run = ws.open()
    run.sh(f"mkfifo in out; {sys.executable} -Sc {shlex.quote(SERVER)} & : >in; cat out", 60)
    return run


def tell(run, code="pass"):
    return run.sh(f"echo {shlex.quote(code)} >in; cat out", 60).stdout


def megabytes(ws, run):
    assert why_no_memory(ws._history.store, run.head) is None
    found = map(os.lstat, ws._history.store.cache.directory.glob("overlay-*/images/**/*"))
    return sum({one.st_ino: one.st_blocks for one in found}.values()) / 2048


def test_every_step_comes_back_with_the_bytes_that_it_had(run):
    rng, steps = random.Random(0), []
    for number, change in enumerate(rng.sample(CHANGES, len(CHANGES)) + rng.sample(CHANGES, 7)):
        steps.append((tell(run, f"for one in regions: write(one, 2)\n{change}"), run.head, change))
        if number == len(CHANGES):
            run = run.fork()
    for sums, commit, change in steps:
        fork = run.fork(at=commit)
        assert (tell(fork), fork.restored.processes) == (sums, "memory"), change
        fork.close()


def test_images_grow_by_what_changed(ws, run):
    tell(run, "regions.append(region(2000, mmap.MAP_SHARED)); open('/dev/shm/file', 'wb').write(b'x' * 2**23)")
    first = megabytes(ws, run)
    for _ in range(5):
        tell(run, "write(heap, 2**20 // P); write(regions[-1], 2**20 // P)")
    assert 10 <= megabytes(ws, run) - first < 15


def test_images_stay_within_their_budget_at_every_step(ws, run, monkeypatch):
    monkeypatch.setenv("SHEPHERD_IMAGES_MB", "55")
    first = run.head
    for _ in range(8):
        sums = tell(run, "write(heap, 2**22 // P * 2)")
        assert megabytes(ws, run) <= 55
    assert tell(run.fork()) == sums
    assert "no longer in the cache" in why_no_memory(ws._history.store, first)


@pytest.mark.parametrize("damage", [os.unlink, lambda file: file.write_bytes(bytes(file.stat().st_size))])
def test_damage_to_an_image_does_not_pass_to_the_next(ws, run, damage):
    assert why_no_memory(ws._history.store, run.head) is None
    for file in ws._history.store.cache.directory.glob("overlay-*/images/**/pagemap-*"):
        time.sleep(0.02)  # A tick of the clock that files have.
        damage(file)
    sums = tell(run, "write(heap, 5)")
    assert tell(run.fork()) == sums


def test_the_kernel_names_the_pages_that_were_written_or_dropped():
    if not memory.can_track(os.getpid()):
        pytest.skip("this kernel has no soft-dirty marks")
    size = mmap.PAGESIZE
    heap = mmap.mmap(-1, 64 * size, mmap.MAP_PRIVATE)
    heap.madvise(mmap.MADV_DONTDUMP)  # So it is a region by itself.
    heap.write(b"x" * len(heap))
    first = ctypes.addressof(ctypes.c_char.from_buffer(heap)) // size
    tracking = memory.Tracking(os.getpid())
    heap[3 * size] = 0
    heap.madvise(mmap.MADV_DONTNEED, 9 * size, size)
    assert heap[9 * size] == 0
    assert list(tracking.written([range(first, first + 64)])) == [first + 3, first + 9]
