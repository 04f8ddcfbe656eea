"""Pulling an image into a cache that all of the user's workspaces share.

Each blob is kept once, under its digest. An image is an OCI layout whose blobs are hard links to those.
"""

import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from shepherd.errors import ShepherdError
from shepherd.sandbox.rootfs import unpack
from shepherd.sandbox.rootfs.registry import DIGEST, Name, Registry, Unavailable
from shepherd.store.cache import shared
from shepherd.store.locks import Lock

_log = logging.getLogger("shepherd")


class _Descriptor(BaseModel):
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: Annotated[int, Field(ge=0)]
    platform: dict[str, Any] = {}


class _Manifest(BaseModel):
    """An index has `manifests`, and an image the other two."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] = []


def pull(text: str) -> Path:
    """The OCI layout of the image with this name."""
    return _pulled(Name.parse(text), shared().parent / "images")


@cache
def _known(name: Name, top: Path) -> list[Path]:
    """A tag is looked up once in a process, so that the runs of one experiment have the same image."""
    return []


def _pulled(name: Name, top: Path) -> Path:
    note = top / "names" / hashlib.sha256(str(name).encode()).hexdigest()
    try:
        for part in ("names", "blobs"):
            (top / part).mkdir(parents=True, exist_ok=True)
        with Lock(note.with_suffix(".lock")):
            have = note.resolve() if (note / "index.json").is_file() else None
            if have and (name.is_pinned or have in _known(name, top)):
                return have
            try:
                with closing(Registry(name)) as registry:
                    layout = _Puller(registry, name, top).layout()
            except Unavailable as error:
                if not have:
                    raise
                _log.warning("%s Using %s as it was last pulled.", error.cause, name)
                layout = have
            note.unlink(missing_ok=True)
            note.symlink_to(f"../{layout.name}")
    except OSError as error:
        raise ShepherdError(f"Cannot keep the image {name} in {top}: {error.strerror}.", "Make room there.") from None
    _known(name, top).append(layout.resolve())
    return layout.resolve()


class _Puller:
    def __init__(self, registry: Registry, name: Name, top: Path) -> None:
        self._registry, self._name, self._top = registry, name, top

    def layout(self) -> Path:
        own, manifest = self._manifest(self._name.version)
        if manifest.manifests is not None:
            own, manifest = self._manifest(self._for_this_machine(manifest.manifests))
        if manifest.config is None:
            raise self._bad("its manifest has no configuration")
        parts = [manifest.config, *manifest.layers]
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
        with tempfile.TemporaryDirectory(dir=self._top, prefix="partial-") as scratch:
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
            if not self._blob(got.digest).exists():
                partial.replace(self._blob(got.digest))
        return got

    def _blob(self, digest: str) -> Path:
        return self._top / "blobs" / digest.removeprefix("sha256:")

    def _bad(self, why: str) -> ShepherdError:
        return ShepherdError(f"Cannot pull {self._name}: {why}.", "Try again. If it stays so, the registry's copy is bad.")
