"""Joining an `mx.distributed` group, which MLX reads from the environment once a process."""

import json
import os
import tempfile
from collections.abc import Sequence

import mlx.core as mx

# Where the ring and the JACCL back end, in turn, find their ranks.
HOSTS_VARIABLES = ("MLX_HOSTFILE", "MLX_IBV_DEVICES")


def join_group(rank: int, size: int) -> mx.distributed.Group:
    """Join the group that the environment describes."""
    os.environ["MLX_RANK"] = str(rank)
    group = mx.distributed.init(strict=True, backend="ring" if "MLX_HOSTFILE" in os.environ else "jaccl")
    if group.size() != size:
        raise ValueError(f"MLX's host file lists {group.size()} ranks, but {size} were asked for.")
    return group


def join_ring(rank: int, addresses: Sequence[str]) -> mx.distributed.Group:
    """Join a ring whose ranks listen at these "host:port" addresses."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as hosts:
        json.dump([[address] for address in addresses], hosts)
        hosts.flush()
        os.environ["MLX_HOSTFILE"] = hosts.name
        try:
            return join_group(rank, len(addresses))
        finally:
            del os.environ["MLX_HOSTFILE"]
