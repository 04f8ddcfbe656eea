"""Every name, parameter, verb, flag and route of each release is still there. `surface.py` made the lists."""

import json
import runpy
from pathlib import Path

import pytest
from support import need

HERE = Path(__file__).parent
tool = runpy.run_path(HERE / "surface.py")


@pytest.mark.slow  # It imports every extra.
@pytest.mark.parametrize("release", sorted(HERE.glob("*.json")), ids=lambda path: path.stem)
def test_nothing_released_has_changed(release):
    then, now = json.loads(release.read_text()), tool["surface"]()
    missing = [name for name in now if name.startswith("missing ")]
    assert sum(name.startswith("shepherd.meta.") and name.count(".") == 2 and " " not in name for name in then) >= 19
    then = {name: value for name, value in then.items() if not any(name.startswith(one[8:]) for one in missing)}
    assert [name for name in then if name not in now] == []
    assert [f"{name} {why}" for name in then for why in tool["breaks"](then[name], now[name])] == []
    need(not missing, f"every extra ({', '.join(missing)})")


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (lambda a, b=1, *, c=2, d=3: 0, []),
        (lambda a, b=1, c=2: 0, []),
        (lambda a, b=2, *, c=2: 0, ["changed b"]),
        (lambda x, b=1, *, c=2: 0, ["lost a", "needs x"]),
        (lambda a, *, b=1, c=2: 0, ["changed b"]),
        (lambda a, b=1: 0, ["lost c"]),
        (lambda a, b=1, *, c=2, d: 0, ["needs d"]),
    ],
)
def test_what_counts_as_a_break(new, why):
    assert list(tool["breaks"](tool["parameters"](lambda a, b=1, *, c=2: 0), tool["parameters"](new))) == why
