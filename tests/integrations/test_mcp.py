"""`shepherd mcp`, driven by the official client over standard input and output."""

import asyncio
import sys
from importlib.util import find_spec

import pytest
from support import environment, need

pytestmark = pytest.mark.slow


def drive(ws, conversation, *flags):
    need(find_spec("mcp"), "the mcp extra")
    from mcp import Client, StdioServerParameters

    async def main():
        words = ["-m", "shepherd", "mcp", "-C", str(ws.root), "--backend", ws.backend, *flags]
        async with Client(StdioServerParameters(command=sys.executable, args=words, env=environment())) as client:

            async def call(tool, *, fails=False, **arguments):
                result = await client.call_tool(tool, arguments)
                assert bool(result.is_error) == fails, result.content
                return result.content[0].text

            await conversation(call, {tool.name for tool in (await client.list_tools()).tools})

    asyncio.run(main())


def test_the_client_forks_and_reverts(ws, root):
    stranger = ws.open(name="stranger")

    async def conversation(call, tools):
        assert tools == set("shell read write edit log diff fork revert switch blame bisect sync".split())
        assert ws.runs() == [stranger]
        await call("write", path="a", content="one\n")
        await call("shell", command="sed -i s/1/2/ src/app.py; rm README; export SEEN=yes")
        assert "deleted README" in await call("log")

        assert "other" in await call("fork", at=1, name="other")
        assert await call("shell", command="cat README src/app.py; echo ${SEEN-no}") == "hello\nx = 1\nno"
        await call("edit", path="a", old="one", new="two")
        assert "+two" in await call("diff")

        await call("switch", run="first")
        assert await call("read", path="a") == "one\n"
        undo = (await call("revert", to="1")).split('"')[1]
        assert await call("shell", command="cat README") == "hello"
        await call("revert", to=undo)
        assert await call("shell", command="echo $SEEN; test -e README") == "yes\n[exit code 1]"

        await call("shell", command="touch $'\\xff'")
        assert "added \\udcff" in await call("log", limit=1)
        assert "no step 99" in await call("revert", to=99, fails=True)
        assert "another history" in await call("fork", at="stranger", fails=True)
        assert "no run stranger" in await call("switch", run="stranger", fails=True)
        assert "Cannot read" in await call("read", path="missing", fails=True)
        assert "not a timeout" in await call("shell", command="true", timeout=-1, fails=True)
        await call("apply", fails=True)

    drive(ws, conversation, "--name", "first")
    assert ws.get("other").read("a") == b"two\n"
    assert (root / "README").exists() and not (root / "a").exists()


def test_apply_is_there_only_by_a_flag(ws, root):
    run = ws.open(name="mine")
    run.write("a", "one\n")
    run.close()

    async def conversation(call, tools):
        assert await call("apply") == "Applied: added a."

    drive(ws, conversation, "--run", "mine", "--allow-apply")
    assert (root / "a").read_text() == "one\n"


def test_blame_bisect_sync_undo_and_redo(ws, root):
    async def conversation(call, tools):
        await call("write", path="a", content="one\n")
        await call("shell", command="echo broken >>a")
        assert await call("blame", path="a") == "1 one\n2 broken"
        assert "fails after: 2 " in await call("bisect", command="! grep -q broken a")
        await call("apply")
        (root / "README").write_text("mine\n")
        assert await call("undo") == "Now at step 1." and (root / "a").read_text() == "one\n"
        await call("redo")
        assert (root / "a").read_text() == "one\nbroken\n"
        assert "nothing to redo" in await call("redo", fails=True)
        assert "README" in await call("sync") and await call("read", path="README") == "mine\n"
        assert await call("sync") == "The user has changed nothing."

    drive(ws, conversation, "--allow-apply")
