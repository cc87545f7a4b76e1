"""Running the generators and coroutines in a function's result, whose work has not begun.

Async code runs in the calling thread, since MLX's streams belong to their thread.
"""

import asyncio
import atexit
import contextlib
import copy
import dataclasses
import functools
import inspect
import io
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from pytest_mlx.measure.reach import walk

Loop = asyncio.AbstractEventLoop
MAX_GENERATED_ITEMS = 1_000_000
PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})


def drain(value: Any, loop: Loop | None = None) -> Any:
    """`value` with each iterator in it run into a list and each coroutine awaited; itself if it has none."""
    parts = list(walk([value], {}, lambda one: type(one) not in PLAIN, _is_container))
    finished = {}
    for part in parts:
        if inspect.iscoroutine(part) or inspect.isasyncgen(part):  # a future belongs to whoever made it
            finished[id(part)] = drain(complete(part, loop)[0], loop)
        elif isinstance(part, Iterator) and not isinstance(part, io.IOBase):
            items = list(itertools.islice(part, MAX_GENERATED_ITEMS + 1))
            _check_length(items)
            finished[id(part)] = drain(items, loop)
    if not finished:
        return value
    # deepcopy takes what its memo has in place of a copy, so it rebuilds only the containers.
    kept = {id(part): part for part in parts if not _is_container(part)}
    return copy.deepcopy(value, kept | finished)


def _is_container(one: object) -> bool:
    kind = type(one)
    return (
        issubclass(kind, list | tuple)
        or kind in (dict, OrderedDict, defaultdict)
        or dataclasses.is_dataclass(kind)
    )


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


def complete(value: Any, paused: Loop | None, clock: Callable[[], float] = float) -> tuple[Any, float]:
    """Await `value`, or list an async iterator. Also returns the seconds, without the event loop's start."""

    async def timed() -> tuple[Any, float]:
        start = clock()
        result = await value if inspect.isawaitable(value) else await _listed(value)
        return result, clock() - start

    with _usable_loop() as loop:
        return (paused or loop).run_until_complete(timed())


async def _listed(iterator: AsyncIterator[object]) -> list[object]:
    items = []
    async for item in iterator:
        items.append(item)
        _check_length(items)
    return items


def _check_length(items: list[object]) -> None:
    if len(items) > MAX_GENERATED_ITEMS:
        raise ValueError(f"the function returned a generator of over {MAX_GENERATED_ITEMS:,} items")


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
