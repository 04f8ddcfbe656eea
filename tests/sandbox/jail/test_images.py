import gzip
import io
import json
import os
import random
import tarfile

import pytest
from image_files import as_archive, as_directory, docker, layer, link, oci, programs
from support import need

import shepherd as sp
from shepherd import GitRepo, May, ReadWrite, System, task
from shepherd.sandbox.rootfs import unpack
from shepherd.store.store import Store
from shepherd.trace import tree

TOOLS = "bash", "cat", "ls", "mkdir", "rm", "mv"
SHELL = layer({"bin/bash": b"a shell"})


@pytest.fixture
def load(tmp_path):
    """Gives an image's record, and its files: the content, a link's target, or None for a directory."""
    store = Store(tmp_path / "store")

    def load(path):
        with store.batch() as batch:
            image = unpack.load(store, batch, path)
            found = tree.differences(batch, tree.EMPTY, image["tree"])
            return image, {os.fsdecode(p): batch.get(e.id) if e.kind in "fl" else None for p, _, e in found}

    return load


def test_every_form_gives_the_same_files(tmp_path, load):
    layers = [SHELL, layer({"app/a": b"1"})]
    (tmp_path / "docker.tgz").write_bytes(gzip.compress(layer(docker(layers))))
    whole = {"bin/bash": b"a shell", "app/a": b"1"}
    forms = [
        as_archive(tmp_path / "docker.tar", docker(layers)),
        tmp_path / "docker.tgz",
        as_directory(tmp_path / "docker", docker(layers)),
        as_archive(tmp_path / "oci.tar", oci(layers)),
        as_directory(tmp_path / "oci", oci(layers)),
        as_archive(tmp_path / "export.tar", whole),
        as_directory(tmp_path / "root", whole),
    ]
    for form in forms:
        files = load(form)[1]
        assert b"localhost" in files.pop("etc/hosts")
        assert files == whole | {"app": None, "bin": None, "etc": None}, form


@pytest.mark.slow
def test_zstd_layers(tmp_path, load):
    try:
        import zstandard
    except ImportError:
        need(None, "zstandard")
    assert load(as_directory(tmp_path / "oci", oci([SHELL], zstandard.compress)))[1]["bin/bash"] == b"a shell"


def test_later_layers_hide_replace_and_link(tmp_path, load):
    first = layer({"d/old": b"", "e/old": b"", "gone": b"", "f/x": b"", "usr/lib": None, "lib": link("/usr/lib")})
    second = layer(
        {
            "d/new": b"n",
            "d/.wh..wh..opq": b"",
            "e": None,
            ".wh.gone": b"",
            "f": b"file",
            "lib/a": b"a",
            "hard": link("lib/a", tarfile.LNKTYPE),
            "dev/sda": {"type": tarfile.BLKTYPE},
        }
    )
    files = load(as_archive(tmp_path / "i.tar", docker([SHELL, first, second])))[1]
    files = {name: data for name, data in files.items() if data is not None and name not in ("bin/bash", "etc/hosts")}
    assert files == {"d/new": b"n", "e/old": b"", "f": b"file", "lib": b"/usr/lib", "usr/lib/a": b"a", "hard": b"a"}


def test_a_changed_archive_is_read_again_and_no_other(tmp_path, load, monkeypatch):
    load(path := as_archive(tmp_path / "i.tar", docker([SHELL])))
    assert load(as_archive(path, docker([SHELL], WorkingDir="/new")))[0]["workdir"] == "/new"
    monkeypatch.delattr(unpack, "_read")
    assert load(path)[0]["workdir"] == "/new"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (docker([SHELL, layer({"../out": b""})]), "not a path inside"),
        (docker([SHELL, layer({"x": link("../../etc/passwd", tarfile.LNKTYPE)})]), "not a path inside"),
        (docker([SHELL, layer({"x": link("etc/passwd", tarfile.LNKTYPE)})]), "no file in it"),
        (docker([SHELL, layer({"x": link("x"), "x/y": b""})]), "loop"),
        (docker([SHELL, layer({"d/" * 300 + "x": b""})]), "too long"),
        (docker([layer({"bin/sh": b""})]), "no bash"),
        (docker([SHELL], WorkingDir="/bin/bash"), "working directory"),
        (docker([SHELL], Env="A=1"), "Env"),
        (docker([SHELL]) | {"0/layer.tar": layer({"bin/bash": b"another"})}, "does not match its digest"),
        (docker([SHELL]) | {"manifest.json": b"[{}, {}]"}, "holds 2 images"),
        (docker([SHELL]) | {"manifest.json": b'[{"Config": "../../config.json"}]'}, "lacks the file"),
        (docker([SHELL]) | {"config.json": b'{"os": "windows"}'}, "it is for windows"),
        (oci([SHELL]) | {"index.json": b"{"}, "not JSON"),
    ],
)
def test_a_bad_image_is_refused_with_the_reason(tmp_path, load, files, reason):
    for form in (as_archive(tmp_path / "i.tar", files), as_directory(tmp_path / "i", files)):
        with pytest.raises(sp.ShepherdError, match=reason):
            load(form)


def test_what_is_no_image(tmp_path, load):
    (tmp_path / "text").write_text("FROM debian\n")
    os.mkfifo(tmp_path / "fifo")
    for name, reason in (("debian:12", "docker save"), ("text", "Cannot read"), ("fifo", "neither")):
        with pytest.raises(sp.ShepherdError, match=reason):
            load(tmp_path / name)


def mutated(draw, value):
    """JSON with one part replaced, or a tar with a header that is wrong and yet has the right checksum."""
    if isinstance(value, bytes) and value[:1] in (b"[", b"{"):
        return json.dumps(mutated(draw, json.loads(value))).encode()
    if isinstance(value, bytes):
        data, block = bytearray(value), draw.randrange(8) * 512
        at = block + draw.choice([0, 1, 3, 100, 108, 124, 130, 136, 156, 157, 257, 345, draw.randrange(512)])
        data[at : at + 1] = draw.choice([b"\0", b"/", b".", b"1", b"2", b"7", b"x", b"L", b"S", b"\x80", b"\xff"])
        data[block + 148 : block + 156] = b" " * 8
        data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
        return bytes(data[: draw.choice([None, None, None, draw.randrange(4096)])])
    if isinstance(value, dict | list) and value and draw.random() < 0.8:
        key = draw.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(draw, value[key])
        return value
    return draw.choice([None, 0, True, "", "..", "/", "\0", "\ud800", "=", [], [[]], {}, {"digest": 1}])


def test_damage_never_gives_anything_but_a_clear_error(tmp_path, load):
    draw, accepted, rounds = random.Random(0), 0, int(os.environ.get("SHEPHERD_TEST_FUZZ", 200))
    members = {"bin/bash": b"a shell", "l": link("bin"), "l/x": b"x", "h": link("l/x", tarfile.LNKTYPE), "é" * 90: None}
    for _ in range(rounds):
        layers = [mutated(draw, layer(members)) if (inner := draw.random() < 0.5) else layer(members)]
        files = draw.choice([docker, oci])(layers, Env=["HOME=/h"], WorkingDir="/app")
        if not inner:
            name = draw.choice(sorted(files))
            files[name] = mutated(draw, files[name])
        (tmp_path / "i.tar").unlink(missing_ok=True)
        try:
            accepted += bool(load(as_archive(tmp_path / "i.tar", files)))
        except sp.ShepherdError as error:
            assert error.hint
    assert 0 < accepted < rounds
    assert sorted(os.listdir(tmp_path)) == ["i.tar", "store"]


@pytest.fixture
def image(tmp_path):
    files = layer({"app/data/given": b"given\n", "tmp/t": b"t\n", "root/r": b"r\n", "etc/name": b"image\n"})
    return as_archive(tmp_path / "image.tar", docker([programs(*TOOLS), files], Env=["A=1", "PATH=/bin"], WorkingDir="/app"))


@pytest.mark.namespaces
def test_the_workspace_lies_at_the_working_directory(root, image):
    with sp.workspace(root, image=image) as ws:
        run = ws.open()
        result = run.sh("echo $PWD $A $PATH; cat README /etc/name /tmp/t ~/r; echo 1 >new; echo 2 >/tmp/t; echo 3 >~/r")
        assert (result.stdout, result.stderr) == ("/app 1 /bin\nhello\nimage\nt\nr\n", "")
        assert [change.path for change in run.changes()] == ["new"]
        assert "Read-only file system" in run.sh("echo x >/etc/name").stderr
        assert run.sh("ls /usr/bin").exit_code
        assert run.fork().sh("cat new /tmp/t ~/r").stdout == "1\n2\n3\n"
        assert run.fork(at=0).sh("cat /tmp/t").stdout == "t\n"


@task
def edit(system: May[System, ReadWrite]) -> None:
    """Change the image."""


@pytest.mark.namespaces
def test_with_no_directory_granted_commands_work_in_the_images_own_files(root, image):
    from shepherd.testing import Scripted, call

    model = Scripted([call("bash", command="mv data moved; rm /tmp/t; mkdir /logs; cat moved/given >/logs/out"), "done"])
    with sp.workspace(root, image=image, model=model) as ws:
        run = ws.run(edit, ws.system())
        run.write("/app/x", "x\n")
        assert run.fork().sh("ls . /tmp; cat /logs/out").stdout == ".:\nmoved\nx\n\n/tmp:\ngiven\n"
        assert run.fork(at=0).sh("ls . /tmp /logs").stdout == ".:\ndata\n\n/tmp:\nt\n"
        assert [change.path for change in run.changes()] == ["data/given", "moved/given", "x"]


@task
def inner(repo: May[GitRepo, ReadWrite.only("src")]) -> list[str]:
    return [repo.sh(f"echo x >{path}").stderr for path in ("/etc/name", "README", "src/new", "/tmp/t")]


@task
def outer(repo: GitRepo, system: System) -> list[str]:
    import colorsys  # The host's Python is in sight, though the image has none.

    (repo.path / "mine").write_text(colorsys.__name__)
    return [repo.sh("cat mine; echo >/etc/name").stdout, *inner(repo)]


@pytest.mark.namespaces
def test_a_body_runs_beside_the_image_and_nested_tasks_narrow_it(root, image):
    with sp.workspace(root, image=image) as ws:
        seen, *errors = outer(ws.repo(), ws.system())
    assert seen == "colorsys"
    assert [error.rpartition(": ")[2] for error in errors] == ["Read-only file system\n"] * 2 + [""] * 2


@pytest.mark.namespaces
def test_no_link_in_an_image_leads_to_the_host(root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    links = {name: link(str(outside)) for name in ("proc", "dev", "run", "tmp", "var", "app")}
    through = layer({"escape": link(str(outside)), "escape/f": b"f"})
    files = docker([programs(*TOOLS), through, layer(links)], WorkingDir="/srv/app")
    with sp.workspace(root, image=as_archive(tmp_path / "i.tar", files)) as ws:
        assert ws.open(ws.system()).sh("echo x >/app/g; cat README").stdout == "hello\n"
    assert os.listdir(outside) == []


@pytest.mark.namespaces
def test_a_root_directory(root, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(programs(*TOOLS))) as archive:
        as_directory(tmp_path / "system", {one.name: archive.extractfile(one).read() for one in archive})
    for path in (tmp_path / "system").rglob("*"):
        path.chmod(0o755)
    with sp.workspace(root, image=tmp_path / "system") as ws:
        assert ws.open(ws.system()).sh("rm /bin/ls; pwd; cat README").stdout == f"{root}\nhello\n"
    assert (tmp_path / "system/bin/ls").exists()


@task
def whose(repo: GitRepo) -> str:
    return repo.sh("cat /etc/name").stdout


@task
def caller(repo: GitRepo, image: str, apart: bool = False) -> str:
    other = whose.options(image=image)
    return sp.start(other, repo).wait().result if apart else other(repo)


@pytest.mark.namespaces
def test_an_image_for_one_run(ws, image, monkeypatch):
    monkeypatch.chdir(image.parent)
    chosen = whose.options(image=image.name)
    monkeypatch.chdir("/")
    run = ws.run(chosen, ws.repo())
    assert (run.result, whose(ws.repo())) == ("image\n", "")
    for apart in (False, True):
        assert caller.options(image=image)(ws.repo(), str(image), apart) == "image\n"
        assert "has another system" in ws.run(caller, ws.repo(), str(image), apart).error.cause
    image.unlink()
    assert run.fork(at=0).resume().wait().result == run.replay().result == run.replay(task=whose).result == "image\n"
    with pytest.raises(sp.ShepherdError, match="has another system"):
        run.replay(task=whose.options(image="docker://127.0.0.1:1/other"))
    with pytest.raises(sp.ShepherdError, match="There is no image"):
        ws.run(chosen, ws.repo())
    with pytest.raises(sp.ShepherdError, match="not an image"):
        whose.options(image=3)
