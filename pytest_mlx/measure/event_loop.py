"""Running async code from a synchronous call, in this thread, since MLX's streams belong to their thread."""

import asyncio
import atexit
import contextlib
import functools
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

Loop = asyncio.AbstractEventLoop


def is_async(value: object) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncIterator)


def paused_loop_among(objects: Iterable[Any]) -> Loop | None:
    """Return the loop of a task, queue or lock among these, if its tasks wait for someone to run it."""
    for one in objects:
        if str(type(one).__module__).lstrip("_").startswith("asyncio"):
            loop = getattr(one, "_loop", one)
            if (
                isinstance(loop, Loop)
                and not (loop.is_running() or loop.is_closed())
                and asyncio.all_tasks(loop)
            ):
                return loop
    return None


def complete(
    value: Any, max_items: int, clock: Callable[[], float] = time.perf_counter, paused: Loop | None = None
) -> tuple[Any, float]:
    """Await `value`, or list an async iterator. Also returns the seconds, without the event loop's start."""

    async def timed() -> tuple[Any, float]:
        start = clock()
        result = await value if inspect.isawaitable(value) else await _listed(value, max_items)
        return result, clock() - start

    with _usable_loop() as loop:
        return (paused or loop).run_until_complete(timed())


async def _listed(iterator: AsyncIterator[object], max_items: int) -> list[object]:
    items = []
    async for item in iterator:
        items.append(item)
        if len(items) > max_items:
            raise ValueError(f"the function returned a generator of over {max_items:,} items")
    return items


@functools.cache
def _loop() -> Loop:
    """One for all calls: a lock or a queue stays bound to the loop that first waited on it."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


@contextlib.contextmanager
def _usable_loop() -> Iterator[Loop]:
    """Yield an async test's own loop, since the function may wait for its tasks; or else ours.

    asyncio has no public way to enter a running loop again, so this sets aside its marks of running.
    """
    running: Any = asyncio._get_running_loop()
    if running is None:
        yield _loop()
        return
    with contextlib.ExitStack() as stack:
        task = asyncio.current_task()
        can_enter = hasattr(running, "_ready")  # uvloop, for one, has no such marks
        if not can_enter and asyncio.all_tasks() - {task}:
            raise RuntimeError(
                f"an async function cannot be measured while a {type(running).__module__} event loop has "
                "other tasks, which could not run meanwhile: use asyncio's own loop for this test"
            )
        if task:
            asyncio._leave_task(running, task)
            stack.callback(asyncio._enter_task, running, task)
        asyncio._set_running_loop(None)
        stack.callback(asyncio._set_running_loop, running)
        if can_enter:
            # The loop's outer turn has counted its ready callbacks, and needs as many when it resumes.
            for _ in running._ready:
                stack.callback(running.call_soon, int)
            stack.callback(setattr, running, "_thread_id", running._thread_id)
            running._thread_id = None
        yield running if can_enter else _loop()
