"""The cache of overlay layers. An anchor is a tree for which a stack of layers is ready.

Any other tree is one small layer away from a nearby anchor. Layers are never synced, so the cache
is kept apart for each boot: one that a power cut may have torn is never used.
"""

import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from shepherd.errors import Damaged
from shepherd.sandbox import janitor
from shepherd.sandbox.cache.integrity import Stamps, matches
from shepherd.store.cache import overlay_name
from shepherd.store.files import checkout
from shepherd.store.locks import Lock
from shepherd.store.store import Store
from shepherd.store.worktree.snapshot import Progress
from shepherd.trace.changes import WORK, work
from shepherd.trace.objects import Source
from shepherd.trace.tree import EMPTY, compare, lookup

MAX_LAYERS = 10
_LATEST = "latest"  # The anchor that the next snapshot is built on.
_QUICK = 2000  # A layer of up to so many entries is checked at its first use, however lately another process did.
_JUST_NOW = 0.25  # Seconds, within which no layer is checked twice.
_SLACK = 5  # A fork or a revert leaves compaction to the next seal, unless it is this far over.


class Layer(NamedTuple):
    """`tree` is what the stack gives up to here, `weight` counts entries, `volumes` are those it changes."""

    name: str
    tree: str
    weight: int
    volumes: list[str]


Stack = list[Layer]  # From the bottom up.


class Layers:
    def __init__(self, store: Store, progress: Progress | None = None) -> None:
        self._store, self._progress = store, progress
        self.subdirectory = ""
        self._checked: dict[str, float] = {}  # When this workspace made or last checked each layer.

    @property
    def directory(self) -> str:
        return f"{self._store.cache.directory}/{overlay_name()}{self.subdirectory}"

    @property
    def stamps(self) -> Stamps:
        return Stamps(self.directory)

    def drop_damaged(self, source: Source, stack: Iterable[Layer], *, now: bool = False) -> int:
        """Drop those layers that something has changed, and count them. A stack that lacks one is built again."""
        stamps, dropped = self.stamps, 0
        for layer in stack:
            last = self._checked.get(layer.name)
            if last and not now and time.monotonic() - last < _JUST_NOW:
                continue
            is_due = now or (last is None and layer.weight <= _QUICK)
            self._checked[layer.name] = time.monotonic()
            if not stamps.is_whole(layer.name, partial(self._is_right, source, layer), now=is_due):
                stamps.drop(layer.name)
                dropped += 1
        return dropped

    def _is_right(self, source: Source, layer: Layer, path: str) -> bool:
        with suppress(Damaged):
            return matches(f"{self.directory}/{layer.name}/{path}", lookup(source, layer.tree, path))
        return False

    def holds(self, source: Source, stack: Stack, path: str) -> bool:
        """Whether a file that the stack should give is there, and is as it was written."""
        for layer in reversed(stack):
            with suppress(FileNotFoundError, NotADirectoryError):
                try:
                    changed = os.lstat(f"{self.directory}/{layer.name}/{path}").st_ctime_ns
                except PermissionError:
                    return True
                return changed <= self.stamps.get(layer.name)[0] or self._is_right(source, layer, path)
        return False

    def all(self) -> list[Layer]:
        """The layers that any anchor uses."""
        found: dict[str, Layer] = {}
        with suppress(FileNotFoundError):
            for anchor in os.listdir(f"{self.directory}/anchors"):
                found |= {layer.name: layer for layer in self.find(anchor, used=False) or ()}
        return list(found.values())

    def new_directory(self, kind: str) -> str:
        """Make a directory under `layers` or `live`, and give its path relative to the cache."""
        name = f"{kind}/{os.urandom(6).hex()}"
        try:
            os.mkdir(f"{self.directory}/{name}")
        except FileNotFoundError:
            os.makedirs(f"{self.directory}/{name}")
        return name

    def find(self, anchor: str | None, *, used: bool = True) -> Stack | None:
        stack = self._near(anchor, used=used)
        return stack if stack and anchor in (_LATEST, stack[-1].tree) else None

    def _near(self, anchor: str | None, *, used: bool = True) -> Stack | None:
        """An anchor's stack, or the one that it was told to use when its own was superseded."""
        directory = self.directory
        with suppress(OSError, ValueError, TypeError, IndexError), open(f"{directory}/anchors/{anchor}", "rb") as file:
            stack = [Layer(*layer) for layer in json.load(file)]
            if stack and all(os.path.isdir(f"{directory}/{layer.name}") for layer in stack):
                if used:
                    os.utime(file.fileno())  # `gc` drops the anchors that were used longest ago.
                return stack
        return None

    def stack(self, source: Source, tree: str, near: Iterable[str | None], first: str) -> Stack:
        """The layers for `tree`, built if need be. `near` are trees of earlier steps; `first` is step 0's."""
        if found := self.find(tree):
            return found
        if base := next(filter(None, map(self._near, near)), None):
            with suppress(Damaged):  # The anchor's own tree may have been collected.
                return self._push(source, base, self._build(source, base, tree))
        with self._store.lock("layers"):  # Siblings that start together wait for one copy.
            base = self.find(first) or self._first(source, first)
        return base if tree == first else self._push(source, base, self._build(source, base, tree))

    def begin(self, source: Source, tree: str, anchor: str | None) -> Stack | None:
        """A stack whose top layer is yet to `fill`, if only the workspace differs between `anchor` and `tree`."""
        if os.path.exists(f"{self.directory}/anchors/{tree}") or not (base := self._near(anchor)):
            return None
        if len(base) >= MAX_LAYERS + _SLACK or not source.has(base[-1].tree):
            return None
        if [name for name, _, _ in compare(source, base[-1].tree, tree)] != [WORK]:
            return None
        os.mkdir(f"{self.directory}/{(name := self.new_directory('layers'))}/{WORK.decode()}")
        return [*base, Layer(name, tree, 0, [WORK.decode()])]

    def fill(self, source: Source, begun: Stack) -> Stack:
        *base, top = begun
        path = os.fsencode(f"{self.directory}/{top.name}/") + WORK
        weight = checkout.write_layer(source, path, work(source, base[-1].tree), work(source, top.tree))
        return self._push(source, base, top._replace(weight=weight + 1))

    def _first(self, source: Source, tree: str) -> Stack:
        """A snapshot is mostly the snapshot before it."""
        base = self.find(_LATEST) or []
        try:
            layer = self._build(source, base, tree, progress=self._counter())
        except Damaged:
            layer = self._build(source, base := [], tree, progress=self._counter())
        self._register(_LATEST, stack := self._push(source, base, layer))
        return stack

    def _counter(self) -> Callable[[int], None] | None:
        progress, total = self._progress, 0

        def count(more: int) -> None:
            nonlocal total
            assert progress
            progress("Copying files", total := total + more)

        return count if progress else None

    def _build(
        self,
        source: Source,
        base: Stack,
        tree: str,
        donors: Iterable[Layer] = (),
        progress: Callable[[int], None] | None = None,
    ) -> Layer:
        name = self.new_directory("layers")
        path = os.fsencode(f"{self.directory}/{name}")
        links = [os.fsencode(f"{self.directory}/{donor.name}") for donor in donors]
        try:
            weight = checkout.write_layer(source, path, base[-1].tree if base else EMPTY, tree, links, progress)
        except BaseException:
            checkout.remove(path)
            raise
        return Layer(name, tree, weight, [os.fsdecode(volume) for volume in os.listdir(path)])

    def adopt(self, source: Source, base: Stack, upper: str, tree: str, weight: int, volumes: list[str]) -> None:
        """Seal an upper directory, which nothing writes any more, as the layer that gives `tree`."""
        with self.guarded():
            if not self.find(tree):
                os.rename(upper, f"{self.directory}/{(name := self.new_directory('layers'))}")
                base = self.find(base[-1].tree) or base  # It may have been compacted since it was mounted.
                if len(self._push(source, base, Layer(name, tree, weight, volumes))) > MAX_LAYERS:
                    janitor.later(lambda: self._compact(source, tree))

    def _compact(self, source: Source, tree: str) -> None:
        with self.guarded():
            if stack := self.find(tree):
                self._push(source, stack[:-1], stack[-1], slack=0)

    def guarded(self) -> Lock:
        """A shared lock, held, so that `gc` sees a new layer with its anchor or its user, or not at all."""
        (guard := self._store.cache.guard()).acquire(shared=True)
        return guard

    def _push(self, source: Source, base: Stack, layer: Layer, slack: int = _SLACK) -> Stack:
        stack = [*base, layer]
        if slack:  # Otherwise it is an old layer, whose stack is being compacted.
            self.stamps.set(layer.name, layer.weight)
            self._checked[layer.name] = time.monotonic()
        if len(stack) > MAX_LAYERS + slack:
            # Merge from the top while the next layer is of like weight, so each file is linked O(log n) times.
            above = list(accumulate(layer.weight for layer in reversed(stack)))
            count = next((n for n in range(2, len(stack)) if stack[-n - 1].weight > 2 * above[n - 1]), len(stack))
            stack = self._merged(source, stack, count)
        self._register(layer.tree, stack)
        return stack

    def _merged(self, source: Source, stack: Stack, count: int) -> Stack:
        """A stack that gives the same tree, with one layer for the top `count`."""
        kept, merged = stack[:-count], stack[-count:]
        donors = [] if self.drop_damaged(source, merged, now=True) else merged[::-1]
        try:
            stack = [*kept, self._build(source, kept, merged[-1].tree, donors)]
        except Damaged:
            stack = [self._build(source, [], merged[-1].tree, donors)]
        self.stamps.set(stack[-1].name, stack[-1].weight)
        return stack

    def supersede(self, source: Source, stack: Stack, count: int) -> None:
        """Merge the top `count` layers, and have their own anchors let go of them.

        Such an anchor becomes a link to the one beneath them, on which a fork of its steps then builds.
        """
        *kept, top = new = self._merged(source, stack, count)
        self._register(top.tree, new)
        if (latest := self.find(_LATEST, used=False)) and latest[-1] in stack[-count:]:
            self._register(_LATEST, kept or new)
        if kept and not self.find(kept[-1].tree):
            self._register(kept[-1].tree, kept)
        for old in {layer.tree for layer in stack[-count:]} - {layer.tree for layer in new}:
            os.symlink(kept[-1].tree if kept else _LATEST, link := f"{self.directory}/anchors/new-{os.urandom(6).hex()}")
            os.rename(link, f"{self.directory}/anchors/{old}")

    def _register(self, anchor: str, stack: Stack) -> None:
        if not os.path.isdir(anchors := f"{self.directory}/anchors"):
            os.makedirs(anchors, exist_ok=True)
        with open(temporary := f"{anchors}/new-{os.urandom(6).hex()}", "w") as file:
            file.write(json.dumps(stack))
        os.rename(temporary, f"{anchors}/{anchor}")
