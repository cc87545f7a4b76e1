import dataclasses

import mlx.core as mx
import pytest

from pytest_mlx.measure import operators
from pytest_mlx.measure.device import Target, default_device_name, measuring_on
from pytest_mlx.measure.operators import OPERATORS, SHAPES, Shapes, operator_kernel, uses_tf32

MIB = 2**20
SMALL = Shapes(mx.float32, 128, 256, 4, 2, 64, 16, 32, 64, (16, 64, 128), (20, 32), 128)
QUANTIZED = 1 / 2 + 2 * 4 / 64  # bytes a weight: four bits, and a scale and a bias for 64
# Worked out from SMALL, for one layer: (bytes, FLOPs).
WORK = {
    "attention-prefill": (4 * 64 * 16 * (4 + 2 + 2 + 4), 4 * 4 * 64 * sum(range(1, 17))),
    "attention-long": (4 * 64 * (2 * 4 + 2 * 2 * 64), 4 * 4 * 64 * 64),
    "attention-strided": (4 * 64 * (2 * 4 + 2 * 2 * 32), 4 * 4 * 64 * 32),
    "matvec": (4 * (128 * 256 + 128 + 256), 2 * 128 * 256),
    **{f"qmm-{n}": (QUANTIZED * 128 * 256 + 4 * n * (128 + 256), 2 * n * 128 * 256) for n in (1, 8, 512)},
    "gather_qmm": (QUANTIZED * 16 * 64 * 128 + 4 * (2 * 128 + 16 + 16 * 64), 2 * 16 * 64 * 128),
    "rms_norm": (4 * 128 * (2 * 16 + 1), 4 * 16 * 128),
    "rope": (4 * 2 * 4 * 16 * 64, 3 * 4 * 16 * 64),
    "conv1d": (4 * 32 * (20 + 3 * 32 + 10), 2 * 10 * 32 * 3 * 32),
    "qmm-chain": (32 * (QUANTIZED * 128 * 128 + 4 * 2 * 128), 32 * 2 * 128 * 128),
}


@pytest.fixture
def target(hardware, mlx_device):
    target = Target(hardware, default_device_name())
    with measuring_on(target):
        yield target


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(operators, "_BEYOND_CACHES_BYTES", MIB // 2)
    for device, shapes in SHAPES.items():
        monkeypatch.setitem(SHAPES, device, dataclasses.replace(SMALL, dtype=shapes.dtype))


@pytest.mark.parametrize("name", OPERATORS)
def test_the_check_accepts_the_output_and_refuses_one_wrong_row(target, small, name):
    kernel = operator_kernel(name, target)
    outputs = kernel.run()
    assert kernel.is_right(outputs)
    last_row = (-1,) * (outputs[-1].ndim - 1)
    outputs[-1][last_row] *= 1.2
    assert not kernel.is_right(outputs)


@pytest.mark.parametrize("name", OPERATORS)
def test_bytes_and_flops(hardware, small, name):
    target = Target(hardware, "cpu")
    with measuring_on(target):
        kernel = operator_kernel(name, target)
        layers = len(kernel.run())
    assert (kernel.bytes / layers, kernel.flops / layers) == WORK[name]


def test_each_layer_has_weights_of_its_own(target, monkeypatch):
    monkeypatch.setattr(operators, "_BEYOND_CACHES_BYTES", 16 * MIB)
    monkeypatch.setitem(SHAPES, target.name, dataclasses.replace(SMALL, intermediate=4096))
    mx.synchronize()
    before = mx.get_active_memory()
    kernel = operator_kernel("matvec", target)
    assert kernel.bytes >= 16 * MIB
    assert mx.get_active_memory() - before >= 0.95 * kernel.bytes


def test_tf32_is_reported_exactly_when_products_lose_digits(target):
    a = mx.random.normal((512, 512), key=mx.random.key(0))
    error = mx.abs(a @ mx.eye(512) - a).max().item()
    assert uses_tf32(target) == (error > 1e-5)
