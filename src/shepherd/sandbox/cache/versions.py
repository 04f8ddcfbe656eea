"""Dropping the cached versions of a large file that a run has since replaced.

Overlayfs copies a whole file to change it, so each seal would keep one more copy. The store has them all, in chunks.
"""

from contextlib import suppress

from shepherd.errors import Damaged
from shepherd.sandbox.cache import trim
from shepherd.sandbox.cache.layers import Layers, Stack
from shepherd.store.objects import INLINE
from shepherd.store.store import Store
from shepherd.trace import tree
from shepherd.trace.objects import Source

_LEAST = 2 << 20  # Bytes of old versions that are worth a merge,
_PER_ENTRY = 64 << 10  # and for each entry that it links. Writing so many takes about as long as making a file.


def shed(store: Store, layers: Layers, top: str) -> None:
    """Merge the upper layers of the stack for the tree `top`, if that frees much and is cheap."""
    with layers.guarded():
        stack = layers.find(top, used=False)
        if not stack or not (count := _worth_merging(store.objects, stack)):
            return
        layers.supersede(store.objects, stack, count)
    trim.trim(store.cache, trim.EVERYTHING, None, patience=1)  # Or else the next merge frees them.


def _worth_merging(source: Source, stack: Stack) -> int:
    """How many layers, from the top."""
    best, hidden, weight = 0, 0, stack[-1].weight
    with suppress(Damaged):  # An older layer's tree may have been collected.
        if len(stack) < 2 or not _replaced(source, tree.EMPTY, stack[-2].tree, stack[-1].tree):
            return 0  # As for most seals. The rest takes as long as a diff of the whole run.
        for count in range(2, len(stack) + 1):
            layer, beneath = stack[-count], stack[-count - 1].tree if count < len(stack) else tree.EMPTY
            more = _replaced(source, beneath, layer.tree, stack[-1].tree)
            hidden, weight = hidden + more, weight + layer.weight
            if more >= layer.weight * _PER_ENTRY // 2 and hidden >= max(_LEAST, weight * _PER_ENTRY):
                best = count
    return best


def _replaced(source: Source, beneath: str, layer: str, top: str) -> int:
    """The bytes of the large files in a layer for which `top` has another version."""
    total = 0
    for name, old, new in tree.compare(source, layer, top) if layer != beneath else ():
        if old and new and old.is_dir and new.is_dir:
            total += _replaced(source, tree.inside(tree.child(source, beneath, name)), old.id, new.id)
        elif old and new and old.kind == new.kind == tree.FILE and old.size > INLINE:
            total += old.size if tree.child(source, beneath, name) != old else 0
    return total
