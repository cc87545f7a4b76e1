"""Bringing vLLM's worker processes together as one MLX group."""

import os
import socket
import threading
import time
from datetime import timedelta

import torch
from vllm.config import ParallelConfig
from vllm.distributed.parallel_state import init_distributed_environment
from vllm.distributed.utils import create_tcp_store
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.network_utils import get_open_port

from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime.groups import HOSTS_VARIABLES, join_group, join_ring

logger = init_logger(f"vllm.{__name__}")

HEARTBEAT_SECONDS = 1
SILENCE_LIMIT = timedelta(seconds=15)


def connect(parallel: ParallelConfig, rank: int, local_rank: int, init_method: str) -> MLXCommunicator | None:
    """None for a single rank, whatever group the process may belong to for other reasons."""
    size = parallel.tensor_parallel_size
    if size == 1:
        return None
    has_hosts = any(name in os.environ for name in HOSTS_VARIABLES)
    if parallel.nnodes > 1:
        if not has_hosts:
            raise ValueError(
                f"With --nnodes, tell MLX where its ranks are: set {' or '.join(HOSTS_VARIABLES)}."
            )
        _join_nodes(parallel, rank, local_rank)
    if has_hosts:
        return MLXCommunicator(group=join_group(rank, size))
    store, _, _ = next(torch.distributed.rendezvous(init_method, rank, size))
    store.set(f"ring{rank}", f"127.0.0.1:{get_open_port()}")
    addresses = [store.get(f"ring{other}").decode() for other in range(size)]
    return MLXCommunicator(group=join_ring(rank, addresses))


def _join_nodes(parallel: ParallelConfig, rank: int, local_rank: int) -> None:
    """vLLM sends its schedules to other machines through queues that it sets up over torch's gloo."""
    size, host, port = parallel.world_size, parallel.master_addr, parallel.master_port
    # Given no socket, torch would listen on every interface.
    listener = socket.create_server((host, port)) if rank == 0 else None
    store = create_tcp_store(host, port, listener, world_size=size, is_master=rank == 0)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    # vLLM's group object makes a torch device of the platform's name, and torch knows no "mlx".
    current_platform.device_name = "cpu"
    try:
        init_distributed_environment(size, rank, local_rank=local_rank, backend="gloo")
    finally:
        del current_platform.device_name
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
