"""Small images, made from the host's own programs, in each form that `image=` takes."""

import functools
import gzip
import hashlib
import io
import json
import os
import pathlib
import re
import shutil
import subprocess
import tarfile

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine)


def layer(members):
    """A tar. Bytes are a file, `None` a directory, and a dict the attributes of a `TarInfo`."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, value in members.items():
            member = tarfile.TarInfo(name)
            member.mode, member.type = 0o755, tarfile.DIRTYPE if value is None else tarfile.REGTYPE
            member.size = len(value) if isinstance(value, bytes) else 0
            for attribute in value if isinstance(value, dict) else ():
                setattr(member, attribute, value[attribute])
            archive.addfile(member, io.BytesIO(value) if isinstance(value, bytes) else None)
    return buffer.getvalue()


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


@functools.cache
def programs(*names):
    """A layer with these programs in /bin, and their libraries."""
    paths = {f"bin/{name}": shutil.which(name, path="/usr/bin:/bin:/usr/sbin:/sbin") for name in names}
    listing = subprocess.run(["ldd", *paths.values()], capture_output=True, text=True).stdout
    paths |= {path[1:]: path for path in re.findall(r"(/\S+) \(0x", listing)}
    return layer({name: pathlib.Path(path).read_bytes() for name, path in paths.items()})


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _configuration(layers, config):
    rootfs = {"type": "layers", "diff_ids": list(map(_digest, layers))}
    return json.dumps({"architecture": ARCHITECTURE, "os": "linux", "config": config, "rootfs": rootfs}).encode()


def docker(layers, **config):
    """The files of a `docker save` archive."""
    files = {f"{number}/layer.tar": data for number, data in enumerate(layers)}
    manifest = json.dumps([{"Config": "config.json", "RepoTags": ["test:1"], "Layers": list(files)}]).encode()
    return files | {"config.json": _configuration(layers, config), "manifest.json": manifest}


def oci(layers, compress=gzip.compress, **config):
    """The files of an OCI layout, with an index that lists another platform too."""
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(value, **more):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        files["blobs/" + _digest(data).replace(":", "/")] = data
        return {"digest": _digest(data), "size": len(data), **more}

    manifest = {"config": blob(_configuration(layers, config)), "layers": [blob(compress(data)) for data in layers]}
    ours = blob(manifest, platform={"os": "linux", "architecture": ARCHITECTURE})
    absent = {"digest": _digest(b"absent"), "size": 6, "platform": {"os": "linux", "architecture": "s390x"}}
    return files | {"index.json": json.dumps({"manifests": [blob({"manifests": [absent, ours]})]}).encode()}


def as_archive(path, files):
    path.write_bytes(layer(files))
    return path


def as_directory(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path
