import re

import mlx.core as mx
import pytest

from pytest_mlx.hardware.info import GIB
from vllm_mlx.runtime.memory import Budget, DeviceMemory, Needs, around_pool, device_memory, from_utilization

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
