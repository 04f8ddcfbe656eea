"""The main job on real projects with their dependencies, fetched with the user's own pip and npm."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from disk import bash, ok, paths
from support import need

import shepherd as sp

pytestmark = [pytest.mark.slow, pytest.mark.namespaces]
COMMIT = "git -c user.name=A -c user.email=a@example.com commit -q"


def fetch(directory, command):
    done = subprocess.run(["bash", "-ec", command], cwd=directory, capture_output=True, text=True)
    need(done.returncode == 0, f"a package registry ({done.stderr[-500:]})")


def main_job(root, tests, file, good, bad):
    """Break the project in a run, find that out, go back, make a sound change, and apply it."""

    def passes_outside():
        return subprocess.run(["bash", "-c", tests], cwd=root, capture_output=True).returncode == 0

    def status():
        return subprocess.check_output("git status --porcelain .", shell=True, cwd=root, text=True)

    bash(root, "echo mine >NOTES")
    before = status()
    with sp.workspace(root, backend="overlay") as ws:
        run = ws.open()
        assert ok(run, "git status --porcelain .") == before
        ok(run, tests)
        ok(run, bad)
        assert run.sh(tests).exit_code and passes_outside()
        ok(run.fork(2), tests)
        ok(run.revert(2), "git stash -uq")
        ok(run, good)
        ok(run, tests)
        assert "sound" in run.diff() and status() == before
        assert paths(run.apply()) == [file] and passes_outside() and (root / "NOTES").exists()
        bash(root, "git clean -fdxq -e node_modules -e .venv -e NOTES")
        run.unapply()
    assert status() == before


def test_a_python_package_with_lfs_and_a_submodule(tmp_path):
    need(shutil.which("git-lfs"), "git-lfs")
    (root := tmp_path / "toolz").mkdir()
    fetch(root, f"""{os.path.realpath(sys.executable)} -m venv .venv; .venv/bin/pip install -q pytest
        .venv/bin/pip download -q --no-deps --no-binary toolz -d .. toolz==1.0.0
        tar -xf ../toolz-*.tar.gz --strip-components 1 --no-same-owner; .venv/bin/pip install -q -e .""")  # fmt: skip
    bash(tmp_path, f"git init -q lib; cd lib; echo lib >code; git add .; {COMMIT} -m lib")
    bash(root, f"""git init -q; git lfs install --local; git lfs track '*.bin'; head -c 3000000 /dev/urandom >weights.bin
        printf '.venv\n__pycache__\n.pytest_cache\n*.egg-info\n' >.gitignore
        git -c protocol.file.allow=always submodule -q add {tmp_path}/lib lib; git add -A; {COMMIT} -m first
        git config user.name A; git config user.email a@example.com""")  # fmt: skip
    file = "toolz/itertoolz.py"
    bad = f"sed -i 's/return next(iter(seq))/return None/' {file}"
    main_job(root, ".venv/bin/pytest -q toolz/tests/test_itertoolz.py", file, f"echo '# sound' >>{file}", bad)


def test_one_folder_of_an_npm_workspace(tmp_path):
    need(shutil.which("npm"), "npm")
    app = {"name": "web", "type": "module", "devDependencies": {"vite": "5.4.11", "vitest": "2.1.8", "shared": "*"}}
    files = {
        "package.json": json.dumps({"private": True, "workspaces": ["apps/*", "packages/*"]}),
        ".gitignore": "node_modules\ndist\n",
        "packages/shared/package.json": json.dumps({"name": "shared", "version": "1.0.0", "type": "module"}),
        "packages/shared/index.js": "export const two = 2\n",
        "apps/web/package.json": json.dumps(app),
        "apps/web/index.html": '<script type="module" src="/sum.js"></script>\n',
        "apps/web/sum.js": "import { two } from 'shared'\nexport const sum = two + 2\n",
        "apps/web/sum.test.js": "import { sum } from './sum'\ntest('sum', () => expect(sum).toBe(4))\n",
    }
    for name, text in files.items():
        (path := tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    fetch(tmp_path / "repo", "npm install --no-audit --no-fund")
    bash(tmp_path / "repo", f"git init -q; git add -A; {COMMIT} -m 1; git config user.name A; git config user.email a@b.c")
    bad = "echo \"test('bad', () => expect(1).toBe(2))\" >b.test.js"
    main_job(
        tmp_path / "repo/apps/web", "npx vitest run --globals && npx vite build", "sum.js", "echo // sound >>sum.js", bad
    )
