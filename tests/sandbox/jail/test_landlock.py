import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import need

from shepherd.sandbox.kernel import landlock


def confined(work, *paths, **more):
    """Do `work` in a thread that has confined itself."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(landlock.restrict, *paths, **more).result()
        return pool.submit(work).result()


def test_files(tmp_path):
    need("files" in landlock.covers(), "Landlock")
    for name in ("seen", "open", "hidden"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "f").write_text(name)
    paths = [str(tmp_path / "seen"), str(tmp_path / "missing")], [str(tmp_path / "open")]
    assert confined((tmp_path / "seen/f").read_text, *paths) == "seen"
    assert confined(lambda: (tmp_path / "open/g").write_text("x"), *paths) == 1
    for refused in ((tmp_path / "hidden/f").read_text, (tmp_path / "seen/f").unlink, (tmp_path / "seen/g").touch):
        with pytest.raises(PermissionError):
            confined(refused, *paths)
    assert (tmp_path / "hidden/f").read_text() == "hidden"  # Only that thread was confined.


def test_ports():
    need("tcp" in landlock.covers(), "Landlock for TCP")
    with socket.create_server(("127.0.0.1", 0)) as named, socket.create_server(("127.0.0.1", 0)) as other:

        def reach(server):
            with socket.socket() as client:
                return client.connect_ex(server.getsockname()) == 0

        assert confined(lambda: (reach(named), reach(other)), [], [], ports=[named.getsockname()[1]]) == (True, False)
