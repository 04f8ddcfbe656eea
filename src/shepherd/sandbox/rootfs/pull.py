"""Pulling an image from its registry, into the cache that `pulled.py` describes."""

import filecmp
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from shepherd.errors import ShepherdError
from shepherd.sandbox.rootfs import pulled, unpack
from shepherd.sandbox.rootfs.registry import DIGEST, Name, Registry, Unavailable
from shepherd.store.locks import Lock

_log = logging.getLogger("shepherd")
# A tag is looked up once in a process, so that the runs of one experiment have the same image.
_known: dict[Path, str] = {}


class _Descriptor(BaseModel):
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: Annotated[int, Field(ge=0)]
    platform: dict[str, Any] = {}


class _Manifest(BaseModel):
    """An index has `manifests`, and an image the other two."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


@contextmanager
def pull(text: str) -> Iterator[Path]:
    """The OCI layout of the image with this name. It stays for the length of the block."""
    name = Name.parse(text)
    with ExitStack() as stack:
        try:
            layout = _layout(name, stack.enter_context(pulled.held()))
            os.utime(layout)
        except OSError as error:
            cause = f"Cannot keep the image {name} in {pulled.directory()}: {error.strerror}."
            raise ShepherdError(cause, "Make room there, or set XDG_CACHE_HOME to another place.") from None
        yield layout


def _layout(name: Name, top: Path) -> Path:
    note = top / "names" / hashlib.sha256(str(name).encode()).hexdigest()
    with Lock(note.with_suffix(".lock")):
        wanted = name._replace(version=_known.get(note, name.version))
        have = top / _known[note].replace(":", "-") if note in _known else note.resolve()
        if (is_whole := (have / "index.json").is_file()) and wanted.is_pinned:
            return have
        try:
            with closing(Registry(wanted)) as registry:
                have = _Puller(registry, wanted, top).layout()
        except Unavailable as error:
            if not is_whole:
                raise
            _log.warning("%s Using %s as it was last pulled.", error.cause, name)
        note.unlink(missing_ok=True)
        note.symlink_to(f"../{have.name}")
        _known[note] = have.name.replace("-", ":")
        return have


def drop_if_damaged(layout: Path) -> bool:
    """So that the next pull fetches what is wrong again."""

    def is_damaged(blob: Path) -> bool:
        with open(blob, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() != blob.name

    damaged = list(filter(is_damaged, layout.glob("blobs/sha256/*")))
    for blob in damaged:
        (layout.parent / "blobs" / blob.name).unlink(missing_ok=True)
    if damaged:
        pulled.drop(layout)
    return bool(damaged)


class _Puller:
    def __init__(self, registry: Registry, name: Name, top: Path) -> None:
        self._registry, self._name, self._top = registry, name, top

    def layout(self) -> Path:
        own, manifest = self._manifest(self._name.version)
        if manifest.manifests is not None:
            own, manifest = self._manifest(self._for_this_machine(manifest.manifests))
        if manifest.config is None:
            raise self._bad("its manifest has no configuration")
        parts = {part.digest: part for part in (manifest.config, *manifest.layers)}.values()
        if missing := [part for part in parts if not self._blob(part.digest).exists()]:
            _log.warning("Pulling %s: %.0f MB.", self._name, sum(part.size for part in missing) / 1e6)
        for part in missing:
            with self._registry.get("blobs", part.digest) as pieces:
                self._keep(pieces, part.digest, part.size)
        layout = self._top / own.digest.replace(":", "-")
        with Lock(layout.with_suffix(".lock")):
            if not (layout / "index.json").exists():  # It is written last.
                (blobs := layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
                for blob in {self._blob(part.digest) for part in (own, *parts)}:
                    (blobs / blob.name).unlink(missing_ok=True)
                    os.link(blob, blobs / blob.name)
                (layout / "index.new").write_text(_Manifest(manifests=[own]).model_dump_json(exclude_defaults=True))
                (layout / "index.new").replace(layout / "index.json")
        return layout

    def _for_this_machine(self, manifests: list[_Descriptor]) -> str:
        ours = f"linux/{unpack.architecture()}"
        offered = {f"{one.platform.get('os')}/{one.platform.get('architecture')}": one for one in reversed(manifests)}
        if ours not in offered:
            cause = f"The image {self._name} is not built for {ours}, only for {sorted(offered)!r:.200}."
            raise ShepherdError(cause, "Choose another image or tag.")
        return offered[ours].digest

    def _manifest(self, version: str) -> tuple[_Descriptor, _Manifest]:
        with self._registry.get("manifests", version) as pieces:
            own = self._keep(pieces, version if re.fullmatch(DIGEST, version) else None, unpack.MAX_JSON)
        try:
            return own, _Manifest.model_validate_json(self._blob(own.digest).read_bytes())
        except ValidationError:
            raise self._bad("its manifest is not in the OCI format or in Docker's") from None

    def _keep(self, pieces: Iterable[bytes], expected: str | None, most: int) -> _Descriptor:
        digest = hashlib.sha256()
        with tempfile.TemporaryDirectory(dir=self._top, prefix=pulled.PARTIAL) as scratch:
            with open(partial := Path(scratch, "blob"), "wb") as file:
                for piece in pieces:
                    if file.tell() + len(piece) > most:
                        raise self._bad(f"a part is larger than the {most:,} bytes that it may have")
                    digest.update(piece)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
                got = _Descriptor(digest=f"sha256:{digest.hexdigest()}", size=file.tell())
            if expected not in (None, got.digest):
                raise self._bad(f"what came for {expected} has another digest")
            if not (self._blob(got.digest).exists() and filecmp.cmp(partial, self._blob(got.digest), shallow=False)):
                partial.replace(self._blob(got.digest))
        return got

    def _blob(self, digest: str) -> Path:
        return self._top / "blobs" / digest.removeprefix("sha256:")

    def _bad(self, why: str) -> ShepherdError:
        return ShepherdError(f"Cannot pull {self._name}: {why}.", "Try again. If it stays so, the registry's copy is bad.")
