import functools
import os
import tempfile
from pathlib import Path

import pytest
from support import need

import shepherd as sp
from shepherd.sandbox import backends
from shepherd.store.store import Store

BACKEND = os.environ.get("SHEPHERD_TEST_BACKEND", "auto")


@pytest.fixture(autouse=True, scope="session")
def caches_of_our_own(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("caches"))


@pytest.fixture(autouse=True)
def caches(tmp_path_factory, monkeypatch):
    """Where this test's caches are."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(path := tmp_path_factory.mktemp("cache")))
    return path / "shepherd/caches"


@pytest.fixture
def root(tmp_path):
    """A small project of the user's."""
    path = tmp_path / "project"
    (path / "src").mkdir(parents=True)
    (path / "src/app.py").write_text("x = 1\n")
    (path / "README").write_text("hello\n")
    return path


@pytest.fixture
def ws(root):
    with sp.workspace(root, backend=BACKEND) as workspace:
        yield workspace


def pytest_runtest_setup(item):
    if item.get_closest_marker("namespaces"):
        if BACKEND == "copy":
            pytest.skip("the copy backend lacks this")
        reason = _why_no_overlay()
        need(reason is None, f"the overlay backend ({reason})")


@functools.cache
def _why_no_overlay():
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", f"{directory}/cache")
        store = Store(Path(directory, "store"))
        try:
            return backends.why_no_overlay(store)
        finally:
            store.db.close()
