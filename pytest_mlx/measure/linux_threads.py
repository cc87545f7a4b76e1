"""Taking the races out of this process's threads, with settings that Linux allows any user."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

assert sys.platform == "linux"

_WAKE_SECONDS = 0.0005


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """Put all threads on one core, under a policy in which one that wakes does not preempt."""
    before, own = {}, (os.sched_getaffinity(0), os.sched_getscheduler(0))
    core, done = {psutil.Process().cpu_num()}, threading.Event()

    def wake() -> None:
        """MLX spins while it waits, and would keep the core until the kernel's next tick, up to 10 ms."""
        _schedule(threading.get_native_id(), core, os.SCHED_OTHER)
        while not done.wait(_WAKE_SECONDS):
            pass

    waker = threading.Thread(target=wake, daemon=True)
    try:
        for thread in _threads():
            with contextlib.suppress(OSError):  # it has ended
                before[thread] = os.sched_getaffinity(thread), os.sched_getscheduler(thread)
                _schedule(thread, core, os.SCHED_BATCH)
        waker.start()
        yield
    finally:
        done.set()
        if waker.is_alive():
            waker.join()
        for thread in _threads():
            _schedule(thread, *before.get(thread, own))  # a new thread has inherited ours


def _threads() -> list[int]:
    return [int(path.name) for path in Path("/proc/self/task").glob("*")]


def _schedule(thread: int, cores: set[int], policy: int) -> None:
    with contextlib.suppress(OSError):  # it has ended, or a sandbox refuses
        os.sched_setaffinity(thread, cores)
        if os.sched_getscheduler(thread) in (os.SCHED_OTHER, os.SCHED_BATCH):  # others need privileges
            os.sched_setscheduler(thread, policy, os.sched_param(0))
