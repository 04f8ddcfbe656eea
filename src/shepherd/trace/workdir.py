"""The files of a run that works in its image's own working directory, as one that is granted none of the user's does.

The `system` volume holds only what differs from the image, so each commit also records that directory whole.
"""

import os
from typing import NamedTuple

from shepherd.trace import tree
from shepherd.trace.changes import SYSTEM
from shepherd.trace.effects import Start
from shepherd.trace.objects import Sink, Source
from shepherd.trace.tree import EMPTY, Entry


class Workdir(NamedTuple):
    """`image` is the tree of the image's root, and `tree` that of `path`, with the run's changes."""

    path: str
    image: str
    tree: str

    @classmethod
    def of(cls, sink: Sink, start: Start, world: str) -> "Workdir | None":
        if not start.image or start.policy.paths or start.image["workdir"] == "/":
            return None
        path, image = start.image["workdir"], start.image["tree"]
        return cls(path, image, tree.inside(tree.lookup(sink, image, path))).moved(sink, EMPTY, world)

    def moved(self, sink: Sink, old: str, new: str) -> "Workdir":
        """As it is in the tree of volumes `new`, given that this is how it is in `old`. It costs what changed."""
        (was_beneath, before), (beneath, after) = (self._layers(sink, world) for world in (old, new))
        if was_beneath != beneath:
            return self._replace(tree=_overlaid(sink, beneath, beneath, EMPTY, after))
        return self._replace(tree=_overlaid(sink, beneath, self.tree, before, after))

    def _layers(self, source: Source, world: str) -> tuple[str, str]:
        """What shows of the image at `path`, and what the run has laid over it."""
        beneath, layer = self.image, tree.inside(tree.child(source, world, SYSTEM))
        for name in os.fsencode(self.path).split(b"/")[1:]:
            entry = tree.child(source, layer, name)
            beneath, layer = _showing(tree.child(source, beneath, name), entry), tree.inside(entry)
        return beneath, layer


def _showing(below: Entry | None, above: Entry | None) -> str:
    return tree.inside(below) if above is None or above.kind == tree.DIR else EMPTY


def _overlaid(sink: Sink, beneath: str, seen: str, old: str, new: str) -> str:
    """The directory `beneath` under the layer `new`. Under the layer `old` it was `seen`."""
    edits: dict[bytes, Entry | None] = {}
    for name, before, after in tree.compare(sink, old, new):
        below = tree.child(sink, beneath, name)
        if after and after.is_dir:
            inner = _showing(below, after)
            if before and before.kind == after.kind:
                files = _overlaid(sink, inner, tree.inside(tree.child(sink, seen, name)), before.id, after.id)
            else:
                files = _overlaid(sink, inner, inner, EMPTY, after.id)
            edits[name] = after._replace(kind=tree.DIR, id=files)
        else:
            edits[name] = below if after is None else None if after.kind == tree.WHITEOUT else after
    return tree.update(sink, seen, edits)
