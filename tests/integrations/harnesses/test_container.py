import asyncio

import pytest

from shepherd.integrations.container import Container

pytestmark = pytest.mark.namespaces


def test_commands_stand_alone_and_files_go_in_and_out(ws, root, tmp_path, monkeypatch):
    monkeypatch.setenv("SHEPHERD_ENV", "TOKEN")
    monkeypatch.setenv("TOKEN", "s3cret")
    (root / "src/it's $(here)").write_bytes(b"\xff\0")
    (root / "src/app.py").chmod(0o755)
    (root / "src/link").symlink_to("app.py")
    box = Container(Container.open(ws, "my task/1", None, []).run, "/tmp")

    async def main():
        await box.upload(root / "src", "in")
        first = await box.exec(["bash", "-c", 'test -x link -a -L link && echo "$A" ${#TOKEN}'], cwd="in", env=env)
        second = await box.exec(["bash", "-c", "echo $PWD $A; cat"], stdin=b"fed")
        await box.download_directory("in", tmp_path / "out")
        with pytest.raises(FileNotFoundError):
            await box.read(str(root / "README"))
        return first.stdout, second.stdout

    env = {"A": "$(a) 'b'", "TOKEN": "s3cret"}
    assert asyncio.run(main()) == ("$(a) 'b' 6\n", "/tmp\nfed")
    out = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if not path.is_symlink()}
    assert out == {"app.py": b"x = 1\n", "link": b"x = 1\n", "it's $(here)": b"\xff\0"}
    assert box.run.name == "my-task-1" and not any("s3cret" in str(commit.effect) for commit in box.run.trace)


def test_a_cancelled_command_is_killed_and_its_work_is_kept(ws):
    box = Container(Container.open(ws, "slow", None, []).run, "/tmp")

    async def main():
        while "kept" not in (await box.exec(["ls"])).stdout:  # Under load it may be cancelled before it has begun.
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(box.exec(["bash", "-c", "touch kept; sleep 200; touch late"]), 0.5)
        return (await box.exec(["ls", "kept", "late"])).stdout

    assert asyncio.run(main()) == "kept\n"
