import re

import mlx.core as mx
import pytest

from benchmarks.harness.models import llama, random_tokens, sensitive
from benchmarks.harness.scheduler import Request, Scheduler
from pytest_mlx.hardware.info import GIB
from vllm_mlx.runtime.memory import (
    Budget,
    DeviceMemory,
    Needs,
    around_pool,
    device_memory,
    estimate_attention,
    from_utilization,
)
from vllm_mlx.runtime.model import prepare

NEEDS = Needs(weights=3 * GIB, activations=GIB, longest_sequence=GIB)


def device(total=16, usable=16):
    return DeviceMemory(total * GIB, int(usable * GIB))


def test_the_budget_follows_the_utilization():
    assert from_utilization(0.5, device(), NEEDS) == Budget(3 * GIB, GIB, GIB, 8 * GIB)
    assert from_utilization(0.75, device(), NEEDS) == Budget(6 * GIB, 2 * GIB, GIB, 12 * GIB)


def test_the_budget_stays_within_what_is_free():
    assert from_utilization(1, device(usable=8), NEEDS) == from_utilization(0.5, device(), NEEDS)


def test_mlx_is_held_to_the_budget():
    cache, memory = mx.set_cache_limit(0), mx.set_memory_limit(GIB)
    from_utilization(0.5, device(), NEEDS).set_limits()
    assert (mx.set_cache_limit(cache), mx.set_memory_limit(memory)) == (GIB, 8 * GIB)


def test_the_longest_sequence_comes_before_the_workspace():
    assert from_utilization(1, device(usable=5), NEEDS) == Budget(GIB, 0, GIB, 5 * GIB)


@pytest.mark.parametrize(
    ("utilization", "memory", "ending"),
    [
        (0.15, device(), "--gpu-memory-utilization 0.15 allows 2.4 GiB. Raise it to 0.32 or more."),
        (0.3, device(), "Raise it to 0.32 or more, or lower --max-model-len."),
        (0.9, device(usable=3.5), "Only 3.5 GiB of 16 GiB is free. Close other programs."),
        (0.9, device(4, 4), "The device has 4 GiB. Choose a smaller or quantized model."),
    ],
)
def test_a_shortage_names_what_would_help(utilization, memory, ending):
    with pytest.raises(MemoryError, match=re.escape(ending) + "$"):
        from_utilization(utilization, memory, NEEDS)


def test_a_pool_of_a_given_size():
    assert around_pool(3 * GIB, device(), NEEDS, "--size") == Budget(3 * GIB, GIB, GIB, 16 * GIB)
    assert around_pool(12 * GIB, device(), NEEDS, "--size").workspace == 0
    with pytest.raises(MemoryError, match=r"--size asks for 13 GiB, but .* only 12 GiB is free"):
        around_pool(13 * GIB, device(), NEEDS, "--size")
    with pytest.raises(MemoryError, match=r"--size gives 0\.5 GiB, and the longest sequence needs 1 GiB"):
        around_pool(GIB // 2, device(), NEEDS, "--size")


def test_metal_goes_by_its_working_set_however_little_is_available(monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 12 * GIB})
    monkeypatch.setattr("vllm_mlx.runtime.memory.available_memory_bytes", lambda: GIB)
    assert device_memory() == device(12, 12)
    assert device_memory(processes=2) == device(6, 6)


def test_this_device(hardware):
    whole = device_memory()
    total_gb = hardware.max_working_set_gb or hardware.gpu_memory_gb or hardware.total_memory_gb
    assert whole.total / GIB == pytest.approx(total_gb, rel=0.01)
    assert whole.usable > mx.get_active_memory()
    assert device_memory(processes=2).total == whole.total // 2


@pytest.mark.requires_backend("cpu")  # whose attention is never fused, and whose peaks repeat
@pytest.mark.parametrize("quantize_cache", [False, True])
def test_a_long_prompt_stays_within_the_estimate(monkeypatch, quantize_cache):
    for name in ("prefill", "memory"):
        monkeypatch.setattr(f"vllm_mlx.runtime.{name}.RESERVED_SCORE_BYTES", 2**20)
    config = llama(layers=3, hidden=8, intermediate=8, heads=4, kv_heads=1, vocab=16) | {"head_dim": 32}
    module, tokens = sensitive(config), random_tokens(config, 700)

    def generate(query_heads):
        model = prepare(module, query_heads, quantize_cache)
        scheduler = Scheduler(model, 1024, workspace_tokens=0)
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        output = scheduler.generate([Request(tokens, 4)])
        return output, mx.get_peak_memory() - before, estimate_attention(model, 2048, len(tokens))

    output, peak, estimate = generate(query_heads=4)
    output_of_one_pass, peak_of_one_pass, _ = generate(query_heads=0)
    assert output == output_of_one_pass
    assert peak < estimate < peak_of_one_pass / 4
