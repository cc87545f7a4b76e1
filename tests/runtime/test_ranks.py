"""The communicator and sharding, with real processes on the ring back end over loopback."""

import json
import subprocess
from contextlib import ExitStack
from importlib.util import find_spec

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.harness.models import save
from benchmarks.harness.ranks import loopback_addresses, rank_process, write_hosts
from tests.runtime import families
from tests.runtime.families import BASE, CONFIGS, prompt
from vllm_mlx.distributed import MLXCommunicator
from vllm_mlx.runtime.loading import parameters
from vllm_mlx.runtime.model import prepare

# MLX lets a shard keep its whole source alive when that wastes under 16 KiB, so the layers must be larger.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
WIDER = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 32, "num_hidden_layers": 1}
SHARDABLE = {
    "llama": BASE | WIDE,
    "llama-4bit": CONFIGS["llama-4bit"] | WIDER,
    "qwen3-experts": CONFIGS["qwen3-experts"] | WIDE,
}
UNSHARDABLE = {
    "gemma3": CONFIGS["gemma3-window"],
    "one-kv-head": BASE | {"num_key_value_heads": 1},
    "narrow-4bit": CONFIGS["llama-4bit"],
}


def launch(folder, size, *arguments, seconds=120):
    """The exit status, output and error output of each rank."""
    hosts = write_hosts(folder / "hosts.json", loopback_addresses(size))
    command = ["-m", "tests.runtime.rank_programs", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(rank_process(hosts, rank, *command, **pipes)) for rank in range(size)
        ]
        return [(*process.communicate(timeout=seconds), process.returncode) for process in processes]


def findings(folder, size, *arguments):
    results = launch(folder, size, *arguments)
    assert [status for _, _, status in results] == [0] * size, [errors for _, errors, _ in results]
    return [json.loads(output) for output, _, _ in results]


def test_one_rank_needs_no_set_up():
    link, array = MLXCommunicator(), mx.arange(6).reshape(2, 3)
    assert (link.rank, link.world_size) == (0, 1)
    for operation in (link.all_reduce, link.all_gather, link.reduce_scatter, link.gather, link.broadcast):
        assert operation(array).tolist() == array.tolist()


def test_bad_arguments():
    link, array = MLXCommunicator(), mx.zeros((2, 3))
    with pytest.raises(ValueError, match="no dimension 2"):
        link.all_gather(array, dim=2)
    with pytest.raises(ValueError, match="no rank 1 in a group of 1"):
        link.broadcast(array, src=1)
    with pytest.raises(ValueError, match="itself"):
        link.send(array)
    with pytest.raises(TypeError, match="not list"):
        link.all_reduce([1])


@pytest.mark.parametrize("size", [2, 3])
def test_collectives(tmp_path, size):
    inputs = [np.arange(18).reshape(3, 6) + 100 * rank for rank in range(size)]
    for rank, found in enumerate(findings(tmp_path, size, "collectives")):
        assert found == {
            "all_reduce": sum(inputs).tolist(),
            "all_gather": [np.vstack(inputs).tolist(), np.hstack(inputs).tolist()],
            "all_gather_strided": np.hstack(inputs).T.tolist(),
            "reduce_scatter": np.hsplit(sum(inputs), size)[rank].tolist(),
            "gather": np.vstack(inputs).tolist() if rank == 1 else None,
            "broadcast": "[-0.0, 1.0, inf]",
        } | ({"recv": inputs[0].tolist()} if rank == 1 else {})


@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_torch_tensors_come_back_as_torch_tensors(tmp_path):
    expected = [[[3, 3]] * 2, [[1, 1, 2, 2]] * 2, [[3, 3]], [[1, 1]] * 2, [[2, 2]] * 2]
    assert findings(tmp_path, 2, "torch_tensors") == [[["torch.bfloat16", values] for values in expected]] * 2


def test_a_rank_that_dies_ends_the_others(tmp_path):
    *others, _ = launch(tmp_path, 3, "last_rank_dies", seconds=30)
    for _, errors, status in others:
        assert status != 0
        assert "connection to a peer was lost" in errors


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    configs = SHARDABLE | UNSHARDABLE
    folders = [save(root / name, families.sensitive(config), config) for name, config in configs.items()]
    return findings(root, 2, "sharded", *folders)


@pytest.mark.parametrize("name", SHARDABLE)
def test_two_ranks_give_the_same_tokens_from_half_the_layers(two_ranks, name):
    module = families.sensitive(SHARDABLE[name])
    whole = prepare(module)
    layer_bytes = sum(weight.nbytes for key, weight in parameters(module).items() if ".layers." in key)
    for found in (rank[name] for rank in two_ranks):
        assert found["tokens"] == [families.greedy(module, prompt(length), 10) for length in (3, 20, 45)]
        assert 0.49 < (found["held_bytes"] - (whole.weight_bytes - layer_bytes)) / layer_bytes <= 0.6
        assert found["kv_bytes"] == whole.kv_bytes_per_token / 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemma3", "mlx-lm cannot shard gemma3_text models"),
        ("one-kv-head", "--tensor-parallel-size 2 does not divide the model's 1 key-value heads"),
        ("narrow-4bit", "--tensor-parallel-size 2 does not divide the model's layers"),
    ],
)
def test_what_cannot_be_sharded(two_ranks, name, message):
    assert all(message in rank[name] for rank in two_ranks)
