"""Bringing vLLM's worker processes together as one MLX group."""

import os
import threading
import time
from datetime import timedelta

import torch
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import init_distributed_environment
from vllm.logger import init_logger
from vllm.utils.network_utils import get_open_port

from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime.groups import HOSTS_VARIABLES, join_group, join_ring

logger = init_logger(f"vllm.{__name__}")

HEARTBEAT_SECONDS = 1
SILENCE_LIMIT = timedelta(seconds=15)


def connect(parallel: ParallelConfig, rank: int, local_rank: int, init_method: str) -> MLXCommunicator:
    size = parallel.tensor_parallel_size
    if size == 1:
        return MLXCommunicator(group=None)
    has_hosts = any(name in os.environ for name in HOSTS_VARIABLES)
    if parallel.nnodes > 1:
        if not has_hosts:
            raise ValueError(
                f"With --nnodes, tell MLX where its ranks are: set {' or '.join(HOSTS_VARIABLES)}."
            )
        _join_nodes(size, rank, local_rank, init_method)
    if has_hosts:
        return MLXCommunicator(group=join_group(rank, size))
    store, _, _ = next(torch.distributed.rendezvous(init_method, rank, size))
    store.set(f"ring{rank}", f"127.0.0.1:{get_open_port()}")
    addresses = [store.get(f"ring{other}").decode() for other in range(size)]
    return MLXCommunicator(group=join_ring(rank, addresses))


def _join_nodes(size: int, rank: int, local_rank: int, init_method: str) -> None:
    """vLLM sends its schedules to other machines through queues that it sets up over torch's gloo."""
    # Its group object names a torch device after the platform, though it puts no tensor there.
    torch.utils.rename_privateuse1_backend("mlx")
    init_distributed_environment(size, rank, init_method, local_rank, backend="gloo")
    group = torch.distributed.new_group(backend="gloo", timeout=SILENCE_LIMIT)
    threading.Thread(target=_exit_when_a_rank_is_lost, args=(group,), daemon=True).start()


def _exit_when_a_rank_is_lost(group: "torch.distributed.ProcessGroup") -> None:
    """vLLM watches only the workers of its own machine, and ends the rest of that machine when one exits."""
    try:
        while True:
            group.allreduce([torch.zeros(1)]).wait()
            time.sleep(HEARTBEAT_SECONDS)
    except RuntimeError as error:
        logger.error("Another rank has gone, so this one stops: %s", error)
        # The main thread may be inside a collective that will never end.
        os._exit(1)
