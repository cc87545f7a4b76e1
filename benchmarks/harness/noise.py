"""A busy neighbour, for the studies of both gates."""

import contextlib
import multiprocessing
import random
import time
from collections.abc import Iterator


def come_and_go() -> None:
    """Burn a core and stream memory, for up to three seconds at a time."""
    source, copy = bytearray(64 << 20), bytearray(64 << 20)
    while True:
        until = time.monotonic() + random.uniform(0.3, 3)
        while time.monotonic() < until:
            copy[:] = source
            sum(range(200_000))
        time.sleep(random.uniform(0.3, 3))


@contextlib.contextmanager
def neighbour(present: bool) -> Iterator[None]:
    if not present:
        yield
        return
    process = multiprocessing.Process(target=come_and_go, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.terminate()
        process.join()
