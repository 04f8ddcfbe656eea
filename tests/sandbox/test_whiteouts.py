import os
import time

import pytest

from shepherd.sandbox import janitor
from shepherd.sandbox.overlay import backend


@pytest.mark.namespaces
def test_a_whiteout_that_loses_a_link_is_not_taken_for_damage(ws, monkeypatch):
    monkeypatch.setattr(backend, "SEAL_AT", 1)
    run = ws.open()
    run.sh("rm README")
    run.close()
    janitor.wait()
    store, layers = ws._history.store, ws._session.backend.layers
    [whiteout] = [path for path in store.cache.directory.glob("overlay-*/layers/*/work/README") if path.is_char_device()]
    time.sleep(0.02)  # A ctime is only as fine as the kernel's tick.
    os.utime(whiteout)
    assert layers.drop_damaged(store.objects, layers.all(), now=True) == 0
    time.sleep(0.02)
    whiteout.unlink()
    assert layers.drop_damaged(store.objects, layers.all(), now=True) == 1
