"""Timing collectives. Rank 0 alone decides how many calls to time, so the other ranks follow its lead."""

import os
from contextlib import contextmanager

import mlx.core as mx

from vllm_mlx.distributed import MLXCommunicator

OPERATIONS = ("all_reduce", "all_gather")
BARE = {"all_reduce": mx.distributed.all_sum, "all_gather": mx.distributed.all_gather}
SIZES = {"4KiB": 2**12, "64KiB": 2**16, "1MiB": 2**20, "16MiB": 2**24}
_END_OF_RUN = -1
_STOP = -1000.0


def identity(link):
    """What makes two measurements comparable. MLX does not name its back end, but its variables tell."""
    backends = {"MLX_IBV_DEVICES": "jaccl", "NCCL_HOST_IP": "nccl"}
    backend = next((name for variable, name in backends.items() if variable in os.environ), "ring")
    return {"world_size": link.world_size, "backend": backend, "launched": "MLX_RANK" in os.environ}


def _message(size, value=1.0):
    message = mx.full((size // 4,), value, mx.float32)
    mx.eval(message)
    return message


@contextmanager
def leading(link, operation, size):
    """Yields a message of `size` bytes. The other ranks answer each `operation` until the block ends."""
    mx.eval(link.broadcast(mx.array([OPERATIONS.index(operation), size])))
    try:
        yield _message(size)
    finally:
        mx.eval(BARE[operation](_message(size, _STOP), group=link.group))


def dismiss(link):
    mx.eval(link.broadcast(mx.array([_END_OF_RUN, 0])))


def follow(link):
    while (order := link.broadcast(mx.array([0, 0])).tolist())[0] != _END_OF_RUN:
        operation, message = BARE[OPERATIONS[order[0]]], _message(order[1])
        # The first number of a sum or a gathering includes rank 0's. Reading it this way runs no kernel.
        while memoryview(operation(message, group=link.group))[0] > 0:
            pass


if __name__ == "__main__":
    follow(MLXCommunicator())
