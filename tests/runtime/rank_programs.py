"""What each process of a ring runs in test_ranks.py. A program prints its findings as JSON."""

import json
import os
import sys
from pathlib import Path

import mlx.core as mx

from vllm_mlx.distributed import MLXCommunicator


def collectives(link):
    mine = mx.arange(18).reshape(3, 6) + 100 * link.rank
    found = {
        "all_reduce": link.all_reduce(mine).tolist(),
        "all_gather": [link.all_gather(mine, dim).tolist() for dim in (0, -1)],
        "all_gather_strided": link.all_gather(mine.T, 0).tolist(),
        "reduce_scatter": link.reduce_scatter(mine).tolist(),
        "gather": None if (gathered := link.gather(mine, dst=1, dim=0)) is None else gathered.tolist(),
        "broadcast": str(link.broadcast(mx.array([-0.0, link.rank, float("inf")]), src=1).tolist()),
    }
    if link.rank == 0:
        link.send(mine)
    elif link.rank == 1:
        found["recv"] = link.recv((3, 6), mx.int32).tolist()
    link.barrier()
    return found


def torch_tensors(link):
    import torch

    mine = torch.full((2, 2), link.rank + 1, dtype=torch.bfloat16)
    results = [link.all_reduce(mine), link.all_gather(mine.T), link.reduce_scatter(mine, 0)]
    if link.rank == 0:
        link.send(mine)
    results.append(link.recv(mine.shape, mine.dtype) if link.rank else mine.clone())
    link.broadcast(mine, src=1)
    return [[str(tensor.dtype), tensor.tolist()] for tensor in (*results, mine)]


def sharded(link, *folders):
    from benchmarks.harness.scheduler import Request, Scheduler
    from tests.runtime.families import prompt
    from vllm_mlx.runtime.loading import load_weights
    from vllm_mlx.runtime.model import prepare
    from vllm_mlx.runtime.sharding import shard

    def serve(folder):
        mx.synchronize()
        before = mx.get_active_memory()
        module = load_weights(Path(folder), mx.float32)
        try:
            shard(module, link.group)
        except ValueError as error:
            return str(error)
        model = prepare(module)
        mx.synchronize()
        held = mx.get_active_memory() - before
        requests = [Request(prompt(length), 10) for length in (3, 20, 45)]
        tokens = Scheduler(model, 256, step_tokens=32).generate(requests)
        return {"tokens": tokens, "held_bytes": held, "kv_bytes": model.kv_bytes_per_token}

    return {Path(folder).name: serve(folder) for folder in folders}


def last_rank_dies(link):
    link.barrier()
    if link.rank == link.world_size - 1:
        os._exit(9)
    while True:
        link.barrier()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](MLXCommunicator(), *sys.argv[2:])))
