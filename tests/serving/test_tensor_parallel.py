"""`--tensor-parallel-size 2` with real servers: on one machine, and as two nodes that meet over loopback."""

import inspect

import psutil
import pytest
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.utils.network_utils import get_open_port

from benchmarks.harness.ranks import loopback_addresses, write_hosts
from tests.runtime import families
from tests.runtime.families import prompt
from tests.serving.servers import complete, eventually, serve, uses_completions
from vllm_mlx.distributed import MLXCommunicator

pytestmark = uses_completions

FLAGS = ["--tensor-parallel-size=2", "--kv-cache-memory-bytes=4194304", "--max-num-batched-tokens=256"]
PROMPTS = [prompt(3), prompt(40), prompt(40) + prompt(260)]


def check_serving(server):
    assert server.listening_addresses() == {"127.0.0.1"}
    with server.client() as client:
        choices = complete(client, PROMPTS, 12, logprobs=1).choices
        # Each rank samples for itself. Were their draws to differ, so would the logprobs that follow.
        (drawn,) = complete(client, PROMPTS[0], 12, temperature=1, logprobs=0).choices
    module = families.module("llama")
    assert [choice.token_ids for choice in choices] == [families.greedy(module, p, 12) for p in PROMPTS]
    scores = families.logprobs(module, PROMPTS[0] + drawn.token_ids)[len(PROMPTS[0]) - 1 :]
    expected = [scores[position, token].item() for position, token in enumerate(drawn.token_ids)]
    assert drawn.logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def check_all_end_without(victim, servers):
    everyone = [process for server in servers for process in server.family()]
    victim.kill()
    assert eventually(lambda: all(map(has_ended, everyone)), 30), [p for p in everyone if not has_ended(p)]
    assert all("died unexpectedly" in server.log.read_text() for server in servers)


@pytest.mark.parametrize(
    "name", ["all_reduce", "all_gather", "reduce_scatter", "gather", "broadcast", "send", "recv", "destroy"]
)
def test_the_communicator_takes_vllms_arguments(name):
    def arguments(owner):
        return [(p.name, p.default) for p in inspect.signature(getattr(owner, name)).parameters.values()]

    assert arguments(MLXCommunicator) == arguments(DeviceCommunicatorBase)


@pytest.mark.requires_memory(8)
def test_one_machine(checkpoint, tmp_path):
    with serve(checkpoint("llama"), tmp_path / "log", *FLAGS) as server:
        server.wait_until_ready()
        check_serving(server)
        _, second = server.named("Worker")
        check_all_end_without(second, [server])


@pytest.mark.requires_memory(8)
def test_two_nodes(checkpoint, tmp_path):
    model, hosts = checkpoint("llama"), write_hosts(tmp_path / "hosts.json", loopback_addresses(2))
    flags = [*FLAGS, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={get_open_port()}"]
    environment = {"MLX_HOSTFILE": hosts, "GLOO_SOCKET_IFNAME": "lo0" if psutil.MACOS else "lo"}
    with (
        serve(model, tmp_path / "first", *flags, **environment) as first,
        serve(model, tmp_path / "second", *flags, "--node-rank=1", "--headless", **environment) as second,
    ):
        first.wait_until_ready()
        check_serving(first)
        check_all_end_without(*second.named("Worker"), [first, second])
