import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from cluster import isolated
from support import need


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.timeout(600)
def test_two_nodes_give_the_local_trees_and_survive_a_kill(tmp_path):
    need(find_spec("ray") and shutil.which("unshare"), "Ray and unshare")
    done = isolated(Path(__file__).with_name("on_ray.py"), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "a node may go" in done.stdout
