import dataclasses

import mlx.core as mx
import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.measure import device
from pytest_mlx.measure.bandwidth import DEFINITIONS, bandwidth_kernel, dispatch_kernel
from pytest_mlx.measure.device import CannotMeasureError, Target, default_device_name, measuring_on
from pytest_mlx.measure.graph import pending_operations
from pytest_mlx.measure.kernel import WrongOutputError, measure_kernel
from pytest_mlx.measure.operators import MATMUL_DTYPES, matmul_kernel, quantized_kernel
from pytest_mlx.measure.reach import find_arrays

MIB = 2**20
BUILDERS = {
    **{name: lambda target, name=name: bandwidth_kernel(name, target, 4 * MIB) for name in DEFINITIONS},
    **{dtype: lambda target, dtype=dtype: matmul_kernel(target, dtype, 128) for dtype in MATMUL_DTYPES},
    **{f"{bits}-bit": lambda target, bits=bits: quantized_kernel(target, bits) for bits in (4, 8)},
    "dispatch": lambda target: dispatch_kernel(3),
}


@pytest.fixture
def target(hardware, mlx_device):
    target = Target(hardware, default_device_name())
    with measuring_on(target):
        yield target


def limits():
    cache, memory = mx.set_cache_limit(1), mx.set_memory_limit(2**40)
    mx.set_cache_limit(cache)
    mx.set_memory_limit(memory)
    return cache, memory, mx.default_device(), mx.default_stream(mx.cpu)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_kernels_check_accepts_its_output_and_refuses_another(target, name):
    kernel = BUILDERS[name](target)
    output = kernel.run()
    assert kernel.is_right(output)
    last = find_arrays(output)[-1]
    last[-1] = last[-1] * 2
    assert not kernel.is_right(output)


@pytest.mark.parametrize(
    ("name", "arrays"), [("read", 1), ("write", 1), ("scale", 2), ("add", 3), ("triad", 3)]
)
def test_the_declared_bytes_are_what_a_kernel_holds_and_makes(target, name, arrays, monkeypatch):
    monkeypatch.setattr(Target, "streams", lambda self: [mx.default_stream(self.device)])
    mx.synchronize()
    mx.clear_cache()
    before = mx.get_active_memory()
    kernel = bandwidth_kernel(name, target, 16 * MIB)
    mx.reset_peak_memory()
    mx.eval(kernel.run())
    assert kernel.bytes == arrays * 16 * MIB
    assert mx.get_peak_memory() - before == pytest.approx(kernel.bytes, rel=0.01)


def test_the_triad_is_one_kernel(target):
    assert pending_operations(bandwidth_kernel("triad", target, MIB).run()) == 1


def test_a_wrong_output_gives_no_figure(target):
    wrong = dataclasses.replace(dispatch_kernel(1), run=dispatch_kernel(2).run)
    with pytest.raises(WrongOutputError):
        measure_kernel(wrong, target)


def test_cores_that_do_not_divide_an_array_still_count_true_bytes(hardware):
    target = Target(dataclasses.replace(hardware, cpu_cores=3), "cpu")
    with measuring_on(target):
        kernel = bandwidth_kernel("scale", target, 4 * MIB)
        assert kernel.bytes == 2 * sum(one.nbytes for one in kernel.run()) < 8 * MIB


@pytest.mark.parametrize(
    ("memory_gb", "name", "mib"),
    [(7, "gpu", 256), (16, "gpu", 512), (512, "gpu", 4096), (2, "cpu", 64), (512, "cpu", 256)],
)
def test_sizes_follow_total_memory_and_fit_in_a_quarter_of_it(memory_gb, name, mib):
    target = Target(HardwareInfo("M1", memory_gb, None, None, backend="metal"), name)
    assert target.array_bytes == mib * MIB
    assert 6 * target.array_bytes <= target.memory_bytes / 4


def test_too_small_a_machine_is_told_so():
    with pytest.raises(CannotMeasureError, match=r"this machine has 1\.00 GiB"):
        _ = Target(HardwareInfo("Unknown", 1, None, None), "cpu").array_bytes


def test_arrays_that_do_not_fit_now_are_refused_rather_than_shrunk(hardware, monkeypatch):
    mx.clear_cache()
    monkeypatch.setattr(device, "available_memory_bytes", lambda: 512 * MIB)
    with pytest.raises(CannotMeasureError, match=r"needs 1\.25 GiB of free memory, and 0\.50 GiB"):
        bandwidth_kernel(
            "add", Target(dataclasses.replace(hardware, max_working_set_gb=None), "cpu"), 256 * MIB
        )


@pytest.mark.parametrize("name", ["gpu", "cpu"])
def test_on_a_mac_the_working_set_says_what_is_free(monkeypatch, name):
    monkeypatch.setattr(device, "available_memory_bytes", lambda: 512 * MIB)
    target = Target(HardwareInfo("M4", 32, 120, 10, backend="metal", max_working_set_gb=20), name)
    assert target.free_bytes() == 20 * 2**30 - mx.get_active_memory()


def test_the_wired_limit_is_restored(monkeypatch):
    history = [5]  # only Metal's build remembers the limit
    monkeypatch.setattr(mx, "set_wired_limit", lambda limit: history.append(limit) or history[-2])
    with device.settings_kept():
        assert mx.set_wired_limit(9) == 5
    assert history[-1] == 5


def test_settings_are_restored_after_an_error(hardware):
    def meddle():
        with measuring_on(Target(hardware, "cpu")):
            mx.set_memory_limit(2**33)
            mx.set_default_stream(mx.new_stream(mx.cpu))
            raise KeyError

    before = limits()
    with pytest.raises(KeyError):
        meddle()
    assert limits() == before
