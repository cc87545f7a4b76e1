"""Running async code from a synchronous call, in this thread, since MLX's streams belong to their thread."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any


def is_async(value: object) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator)


def complete(value: Any, max_items: int, clock: Callable[[], float] = time.perf_counter) -> tuple[Any, float]:
    """Await `value`, or list an async iterator. Also returns the seconds, without the event loop's start."""

    async def timed() -> tuple[Any, float]:
        start = clock()
        result = await value if inspect.isawaitable(value) else await _listed(value, max_items)
        return result, clock() - start

    with _callers_loop_paused():
        return _loop().run_until_complete(timed())


async def _listed(iterator: AsyncIterator[object], max_items: int) -> list[object]:
    items = []
    async for item in iterator:
        items.append(item)
        if len(items) > max_items:
            raise ValueError(f"the function returned a generator of over {max_items:,} items")
    return items


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls: a lock or a queue stays bound to the loop that first waited on it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


@contextlib.contextmanager
def _callers_loop_paused() -> Iterator[None]:
    """An async test's loop is blocked by our call anyway. These are asyncio's hooks for extending it."""
    with contextlib.ExitStack() as stack:
        if running := asyncio._get_running_loop():
            if task := asyncio.current_task():
                asyncio._leave_task(running, task)
                stack.callback(asyncio._enter_task, running, task)
            asyncio._set_running_loop(None)
            stack.callback(asyncio._set_running_loop, running)
        yield
