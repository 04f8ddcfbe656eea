"""Awaiting work that blocks."""

import contextvars
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")


async def in_thread(work: Callable[[], R]) -> R:
    """Like `asyncio.to_thread`, with a thread of its own: a pool would limit how many runs go at once."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(1)
    try:
        return await asyncio.wrap_future(pool.submit(contextvars.copy_context().run, work))
    finally:
        pool.shutdown(wait=False)
