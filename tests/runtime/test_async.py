import asyncio
import threading

import pytest
from support import until

import shepherd as sp
from shepherd.testing import Scripted


class Gate:
    """Holds whoever passes until the event loop, which must therefore be free, opens it."""

    def __init__(self):
        self.reached, self.open = threading.Semaphore(0), threading.Event()

    def hold(self, effect, proceed):
        self.reached.release()
        assert self.open.wait(20)
        return proceed(effect)

    async def arrivals(self, count=1):
        for _ in range(count):
            assert await asyncio.to_thread(self.reached.acquire, timeout=20)

    async def passed(self, waiting, count=1):
        self.open.clear()
        pending = asyncio.ensure_future(waiting)
        await self.arrivals(count)
        assert not pending.done()
        self.open.set()
        return await pending


@sp.task
def echo(repo: sp.GitRepo, word: str) -> str:
    return repo.sh(f"echo {word}").stdout


def test_runs_go_at_once_and_leave_the_loop_free(ws):
    async def main():
        both = asyncio.gather(*(ws.run_async(echo, ws.repo(), word) for word in "ab"))
        first, second = await gate.passed(both, 2)
        assert (first.result, second.result) == ("a\n", "b\n")
        assert (await gate.passed(first.fork().sh_async("echo c"))).stdout == "c\n"

        @sp.task
        def edited(repo: sp.GitRepo, word: str) -> str:
            return repo.sh("touch bad; echo d").stdout

        other = await gate.passed(first.replay_async(edited))
        assert other.result == "d\n"
        assert (await gate.passed(other.bisect_async("test ! -e bad"))).step == 1

    with sp.handle(sp.Shell, (gate := Gate()).hold):
        asyncio.run(main())


def test_a_wait_can_time_out_or_be_cancelled_and_the_run_goes_on(ws):
    async def main():
        await gate.arrivals()
        assert (await run.wait_async(0.01)).status == "running"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run, 0.05)
        until(
            lambda: not any(thread.name.startswith("ThreadPoolExecutor") for thread in set(threading.enumerate()) - before)
        )
        with pytest.raises(sp.ShepherdError, match="not a timeout"):
            await run.wait_async("soon")
        pausing = asyncio.ensure_future(run.pause_async())
        await asyncio.sleep(0.05)
        gate.open.set()
        await pausing
        assert (await run.resume()).result == "a\n"

    with sp.handle(sp.Shell, (gate := Gate()).hold):
        run = ws.start(echo, ws.repo(), "a")
    before = set(threading.enumerate())
    asyncio.run(main())


@pytest.mark.parametrize("delay", [0, 0.5])
def test_cancelling_run_async_interrupts_the_run(ws, delay):
    async def main():
        pending = asyncio.ensure_future(ws.run_async(echo, ws.repo(), "a; sleep 60"))
        await asyncio.sleep(delay)
        pending.cancel()
        with pytest.raises(asyncio.CancelledError):
            await pending

    asyncio.run(main())
    assert [run.status for run in ws.runs()] == ["interrupted"]


@sp.task
async def poll(repo: sp.GitRepo) -> list[str]:
    *answers, done = await asyncio.gather(*(sp.ask_async(word) for word in "abc"), repo.sh_async("echo d"))
    child = await sp.start(echo, repo, "e").wait_async(30)
    return [*answers, done.stdout, child.result]


def test_a_body_asks_several_things_at_once_and_replays(ws):
    together = threading.Barrier(3, timeout=20)

    def answer(request):
        together.wait()
        return request.messages[0].text.upper()

    run = ws.run(poll.options(model=(model := Scripted([answer]))), ws.repo())
    assert run.result == ["A", "B", "C", "d\n", "e\n"], run.error
    for _ in range(3):
        assert run.replay().result == run.result
    assert len(model.calls) == 3
