"""Reading an image into the store: a root directory or a tar of one, a `docker save` archive, or an OCI layout."""

import json
import lzma
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from shepherd.errors import ShepherdError
from shepherd.sandbox.rootfs.tarlayers import Malformed, Names, Root, decompressed, resolve
from shepherd.store.objects import Batch
from shepherd.store.store import Store
from shepherd.store.worktree.snapshot import Progress, scan_directory
from shepherd.trace import tree
from shepherd.trace.grants import within
from shepherd.trace.objects import Links, encode_record, load_record, object_id

MAX_JSON = 16 << 20
_HINT = "Give a root directory or a tar of one, an archive from `docker save`, or an OCI layout."
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_HOSTS = b"127.0.0.1 localhost\n::1 localhost\n"
_Open = Callable[[str], IO[bytes] | None]  # One of an image's files, by its name.


def locate(source: str) -> Path:
    """Where an image is on this machine. One in a registry is pulled first."""
    if source.startswith("docker://"):
        from shepherd.sandbox.rootfs.pull import pull

        with pull(source.removeprefix("docker://")) as layout:
            return layout
    return Path(source)


def load_source(store: Store, batch: Batch, source: str, progress: Progress | None, *, again: bool = True) -> dict[str, Any]:
    """`load`, for a path or a name in a registry. What was damaged since it was pulled is pulled `again`."""
    if not source.startswith("docker://"):
        return load(store, batch, Path(source), progress)
    from shepherd.sandbox.rootfs.pull import drop_if_damaged, pull

    with pull(source.removeprefix("docker://")) as layout:
        try:
            return load(store, batch, layout, progress)
        except ShepherdError as error:
            if not (drop_if_damaged(layout) and again):
                hint = "Choose another image or tag." if error.hint == _HINT else error.hint
                raise ShepherdError(error.cause.replace(str(layout), source), hint) from None
    return load_source(store, batch, source, progress, again=False)


def load(store: Store, batch: Batch, path: Path, progress: Progress | None = None) -> dict[str, Any]:
    """`Start.image`: the `tree`, `env`, `workdir` and `bash` of an image. An archive is read again only if it changed."""
    batch.hold_gc()
    try:
        index = next((path / name for name in ("manifest.json", "index.json") if (path / name).is_file()), None)
        if path.is_dir() and (index is None or (path / "bin").exists()):
            if within(str(store.directory), str(path)) and os.path.ismount(path / "proc"):
                raise Malformed("it is the running system, which May[System, ReadWrite] gives with no image")
            return _describe(batch, scan_directory(store, batch, path, progress).id, {})
        found, name = (index or path).stat(), f"image:{object_id(os.fsencode(path))[:16]}"
        stamp = [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
        with store.lock("image"):  # Runs that start together wait for one reading.
            if (known := store.root(name)) and (record := load_record(batch, known))["stamp"] == stamp:
                return dict(record["image"])
            with ExitStack() as stack:
                image = _read(batch, path, stack, store.directory, progress)
            oid = batch.put(encode_record({"stamp": stamp, "image": image}, Links(trees=[image["tree"]])))
            with batch.publish():
                store.set_root(name, "records", oid)
        batch.hold_gc()
        return image
    except FileNotFoundError:
        hint = f"{_HINT} For an image in a registry, write docker://NAME."
        raise ShepherdError(f"There is no image at {path}.", hint) from None
    except Malformed as error:
        raise ShepherdError(f"Cannot use the image {path}: {error}.", _HINT) from None
    except Exception as error:
        broken = OSError, EOFError, ValueError, OverflowError, RecursionError, IndexError, tarfile.TarError
        if not isinstance(error, (*broken, zlib.error, lzma.LZMAError)) and type(error).__name__ != "ZstdError":
            raise
        reason = str(getattr(error, "strerror", None) or error).splitlines()[:1]
        raise ShepherdError(f"Cannot read the image {path}: {''.join(reason)[:200] or 'it is damaged'}.", _HINT) from error


def _read(batch: Batch, path: Path, stack: ExitStack, scratch: Path, progress: Progress | None) -> dict[str, Any]:
    root = Root(batch, progress)

    def on_disk(name: str) -> IO[bytes] | None:
        found = (path / name).resolve()
        return stack.enter_context(open(found, "rb")) if found.is_relative_to(path) and found.is_file() else None

    if path.is_dir():
        member: _Open = on_disk
    elif not path.is_file():
        raise Malformed("it is neither a file nor a directory")
    else:
        file: IO[bytes] = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        if (plain := decompressed(file)) is not file:  # Its parts are read in another order than they lie in.
            shutil.copyfileobj(plain, file := stack.enter_context(tempfile.TemporaryFile(dir=scratch)))  # noqa: SIM115
            file.seek(0)
        archive = stack.enter_context(tarfile.open(fileobj=file, mode="r:"))  # noqa: SIM115
        members = {os.path.normpath(one.name): one for one in archive}

        def member(name: str) -> IO[bytes] | None:
            try:
                return archive.extractfile(members[os.path.normpath(name)])
            except KeyError:
                return None

        if "bin" in members or not {"manifest.json", "index.json"} & members.keys():
            file.seek(0)
            root.add(file)
            return _describe(batch, root.tree(), {})

    config, layers = _docker(member) if member("manifest.json") else _oci(member)
    machine, system = _field(config, "architecture", str), _field(config, "os", str)
    if machine not in ("", architecture()) or system not in ("", "linux"):
        raise Malformed(f"it is for {system[:20]}/{machine[:20]}, and this is linux/{architecture()}")
    digests = _field(_field(config, "rootfs", dict), "diff_ids", list)
    if len(digests) != len(layers):
        raise Malformed(f"it has {len(layers)} layers, and its configuration lists {len(digests)}")
    for name, digest in zip(layers, digests, strict=True):
        if root.add(_required(member, name)) != digest and str(digest).startswith("sha256:"):
            raise Malformed(f"the layer {name!r:.100} does not match its digest")
    return _describe(batch, root.tree(), _field(config, "config", dict))


def architecture() -> str:
    return _ARCHITECTURES.get(machine := os.uname().machine, machine)


def _field(value: Any, name: str, kind: type) -> Any:
    """An empty one if it is absent or null."""
    if not isinstance(value, dict) or not isinstance(value.get(name), kind | None):
        raise Malformed(f"its {name} is not as the format has it")
    return value.get(name) or kind()


def _required(member: _Open, name: Any) -> IO[bytes]:
    if not isinstance(name, str) or "\0" in name or (file := member(name)) is None:
        raise Malformed(f"it lacks the file {name!r:.100}")
    return file


def _json(member: _Open, name: str) -> Any:
    try:
        return json.loads(_required(member, name).read(MAX_JSON))
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise Malformed(f"{name!r:.100} in it is not JSON") from None


def _only(images: list[Any]) -> Any:
    if len(images) != 1:
        raise Malformed(f"it holds {len(images)} images for linux/{architecture()}, where one is needed")
    return images[0]


def _docker(member: _Open) -> tuple[Any, list[Any]]:
    """The configuration, and the names of the layers."""
    if not isinstance(images := _json(member, "manifest.json"), list):
        raise Malformed("its manifest.json is not that of `docker save`")
    image = _only(images)
    return _json(member, _field(image, "Config", str)), _field(image, "Layers", list)


def _oci(member: _Open) -> tuple[Any, list[Any]]:
    def blob(descriptor: Any) -> str:
        return "blobs/" + str(_field(descriptor, "digest", str)).replace(":", "/")

    todo, seen, manifests = [_json(member, "index.json")], set(), []
    for document in todo:
        manifests += [document] if _field(document, "config", dict) else []
        for descriptor in _field(document, "manifests", list):
            platform = _field(descriptor, "platform", dict)
            ours = not platform or (platform.get("os"), platform.get("architecture")) == ("linux", architecture())
            if ours and (name := blob(descriptor)) not in seen:
                seen.add(name)
                todo.append(_json(member, name))
    manifest = _only(manifests)
    return _json(member, blob(manifest["config"])), list(map(blob, _field(manifest, "layers", list)))


def _describe(batch: Batch, top: str, config: dict[str, Any]) -> dict[str, Any]:
    def link(names: Names) -> bytes | None:
        entry = tree.lookup(batch, top, b"/".join(names))
        return batch.get(entry.id) if entry and entry.kind == tree.LINK else None

    def real(path: str) -> str:
        return "/" + os.fsdecode(b"/".join(resolve(os.fsencode(path).split(b"/"), link)))

    def directory(path: str, what: str) -> str:
        entry = tree.lookup(batch, top, found := real(path))
        if "\0" in path or (entry and not entry.is_dir) or found.split("/")[1] in ("proc", "dev", "sys", "run"):
            raise Malformed(f"its {what} {path!r:.100} cannot be a directory of a run")
        return found

    settings = _field(config, "Env", list)
    if not all(isinstance(one, str) and "\0" not in one for one in settings):
        raise Malformed("its Env is not a list of NAME=VALUE")
    env = {"PATH": _PATH} | {name: value for name, _, value in (one.partition("=") for one in settings) if name}
    home = directory(env.get("HOME") or "/root", "HOME")
    env["HOME"] = "/root" if home == "/" else home
    shells = (real(f"{place}/bash") for place in ("/bin", *_PATH.split(":"), *env["PATH"].split(":")))
    bash = next((path for path in shells if (entry := tree.lookup(batch, top, path)) and entry.kind == tree.FILE), None)
    if bash is None:
        raise Malformed("it has no bash, which commands need")
    workdir = directory(_field(config, "WorkingDir", str), "working directory")
    if not ((hosts := tree.lookup(batch, top, "etc/hosts")) and hosts.size):  # A container engine would supply it.
        name = os.fsencode(real("/etc") + "/hosts")[1:].lstrip(b"/")
        top = tree.graft(batch, top, {name: tree.Entry(tree.FILE, 0o644, batch.put(_HOSTS), len(_HOSTS))})
    return {"tree": top, "env": env, "workdir": workdir, "bash": bash}
