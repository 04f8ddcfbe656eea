"""Differences between texts, and their three-way merge, by lines.

`difflib` takes quadratic time on files that repeat themselves, and puts hunks elsewhere than Git does,
which turns clean merges into conflicts.
"""

import io
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

MAX_TEXT = 64 << 20  # A larger file is taken whole, like a binary one.
_MAX_EDITS = 1000  # In a stretch with no unique line. Beyond it, the stretch is one hunk.
Lines = Sequence[bytes]


class Hunk(NamedTuple):
    """`old[start:end]` became `new[new_start:new_end]`."""

    start: int
    end: int
    new_start: int
    new_end: int


def split(data: bytes) -> list[bytes]:
    """Lines with their ends. Only LF ends one."""
    return io.BytesIO(data).readlines()


def is_text(data: bytes) -> bool:
    return len(data) <= MAX_TEXT and b"\0" not in data[:8000]


def hunks(old: Lines, new: Lines) -> list[Hunk]:
    """What differs, in order. An unchanged line stands between any two hunks."""
    # Each ends with a mark that is never set, so that a run of changed lines always ends.
    gone, come = bytearray(b"\1" * len(old) + b"\0"), bytearray(b"\1" * len(new) + b"\0")
    for i, j in _matches(old, new):
        gone[i] = come[j] = 0
    _slide(old, gone, come)
    _slide(new, come, gone)
    found, i, j = [], 0, 0
    while i < len(gone):
        end, new_end = gone.index(0, i), come.index(0, j)
        if (end, new_end) != (i, j):
            found.append(Hunk(i, end, j, new_end))
        i, j = end + 1, new_end + 1
    return found


def _matches(old: Lines, new: Lines) -> Iterator[tuple[int, int]]:
    """Pairs of equal lines: first those that are unique on both sides, then what lies between them."""
    todo = [(0, len(old), 0, len(new))]
    while todo:
        i, end, j, new_end = todo.pop()
        while i < end and j < new_end and old[i] == new[j]:
            yield i, j
            i, j = i + 1, j + 1
        while i < end and j < new_end and old[end - 1] == new[new_end - 1]:
            end, new_end = end - 1, new_end - 1
            yield end, new_end
        if i == end or j == new_end:
            continue
        left, right, top, new_top = old[i:end], new[j:new_end], i, j
        if anchors := _unique(left, right):
            for x, y in anchors:
                yield top + x, new_top + y
                if i < top + x and j < new_top + y:
                    todo.append((i, top + x, j, new_top + y))
                i, j = top + x + 1, new_top + y + 1
            todo.append((i, end, j, new_end))
        else:
            shared = set(left) & set(right)
            xs, ys = ([n for n, line in enumerate(side) if line in shared] for side in (left, right))
            for x, y in _shortest([left[x] for x in xs], [right[y] for y in ys]):
                yield top + xs[x], new_top + ys[y]


def _unique(old: Lines, new: Lines) -> list[tuple[int, int]]:
    """The longest sequence of lines that each side has once, and in the same order."""
    old_count, new_count = Counter(old), Counter(new)
    place = {line: j for j, line in enumerate(new) if new_count[line] == 1 == old_count[line]}
    pairs = [(i, place[line]) for i, line in enumerate(old) if line in place]
    tails: list[int] = []
    lengths = []
    for _, j in pairs:
        lengths.append(length := bisect_left(tails, j))
        tails[length : length + 1] = [j]
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tails) - len(chain) - 1:
            chain.append(pair)
    return chain[::-1]


def _shortest(old: Lines, new: Lines) -> Iterator[tuple[int, int]]:
    """The equal lines of a shortest edit script, by Myers's algorithm."""
    rounds = [{1: 0}]  # After each edit: how far along `old` each diagonal has come.

    def came_from(last: dict[int, int], k: int) -> tuple[int, int]:
        above, below = last.get(k + 1, -1), last.get(k - 1, -2)
        return (k + 1, above) if below < above else (k - 1, below + 1)

    goal = len(old) - len(new)
    while len(rounds) == 1 or rounds[-1].get(goal, -1) < len(old):
        if len(rounds) > _MAX_EDITS:
            return
        reach = {}
        for k in range(1 - len(rounds), len(rounds), 2):
            x = came_from(rounds[-1], k)[1]
            while x < len(old) and x - k < len(new) and old[x] == new[x - k]:
                x += 1
            reach[k] = x
        rounds.append(reach)
    k = goal
    while len(rounds) > 1:
        end = rounds.pop()[k]
        before, start = came_from(rounds[-1], k)
        yield from ((x, x - k) for x in range(start, end))
        k = before


def _slide(lines: Lines, changed: bytearray, other: bytearray) -> None:
    """Move each run of changed lines that could stand elsewhere to where Git puts it.

    That is next to a change of the other side if it can reach one, and else as far down as it goes.
    """
    # Whether the other side has changed lines after so many unchanged ones.
    facing = [bool(run) for run in other.split(b"\0")]
    end = kept = 0
    while (start := changed.find(1, end)) >= 0:
        kept += start - end
        end, size, best = changed.index(0, start), 0, None
        while size != end - start:  # Until it has swallowed all the runs that it can touch.
            size = end - start
            while start and lines[start - 1] == lines[end - 1]:
                changed[start - 1], changed[end - 1] = 1, 0
                start, end, kept = changed.rfind(0, 0, start) + 1, end - 1, kept - 1
            best = end if facing[kept] else None
            while end < len(lines) and lines[start] == lines[end]:
                changed[start], changed[end] = 0, 1
                start, end, kept = start + 1, changed.index(0, end), kept + 1
                best = end if facing[kept] else best
        while best is not None and end > best:
            changed[start - 1], changed[end - 1] = 1, 0
            start, end, kept = start - 1, end - 1, kept - 1


def merge(
    base: Lines, ours: Lines, theirs: Lines, resolve: Callable[[Lines, Lines], Lines] = lambda mine, other: mine
) -> tuple[list[bytes], list[tuple[int, int]]]:
    """The merged lines, and the first and last line in `ours` of each conflict. Changes that touch conflict.

    `resolve` is given both versions of each conflict, and says what takes its place.
    """
    sides = (ours, theirs)
    todo = sorted(((hunk, side) for side in (0, 1) for hunk in hunks(base, sides[side])), reverse=True)
    merged: list[bytes] = []
    conflicts, done, shift = [], 0, [0, 0]
    while todo:
        start = end = todo[-1][0].start
        starts, touched = [start + by for by in shift], set()
        while todo and todo[-1][0].start <= end:
            hunk, side = todo.pop()
            end, shift[side] = max(end, hunk.end), hunk.new_end - hunk.end
            touched.add(side)
        mine, other = (sides[side][starts[side] : end + shift[side]] for side in (0, 1))
        if len(touched) == 2 and mine != other:
            first = min(starts[0] + 1, max(len(ours), 1))
            conflicts.append((first, max(first, starts[0] + len(mine))))
            mine = resolve(mine, other)
        merged += base[done:start]
        merged += mine if 0 in touched else other
        done = end
    return [*merged, *base[done:]], conflicts
