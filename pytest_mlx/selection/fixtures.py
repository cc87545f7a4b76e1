"""The hardware, hardware_profile and mlx_device fixtures. This module loads in every run: keep it light."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import mlx.core as mx

    from pytest_mlx.hardware import HardwareInfo


@pytest.fixture(scope="session")
def hardware(request: pytest.FixtureRequest) -> HardwareInfo:
    """This machine's HardwareInfo; under --mlx-simulate, the simulated machine's."""
    from pytest_mlx.machine.current import machine, stopping_on_usage_error

    with stopping_on_usage_error(request.session):
        return machine(request.config)


@pytest.fixture(scope="session")
def hardware_profile(pytestconfig: pytest.Config, hardware: HardwareInfo) -> dict[str, float | None] | None:
    """The "bandwidth" and "gpu_cores" of the chip's bin (the highest that fits), or None if it has none."""
    from pytest_mlx.machine.current import chip_table

    bins = chip_table(pytestconfig).get(hardware.chip_name)
    if not bins:
        return None
    bandwidth = hardware.memory_bandwidth_gbs
    cores = (one.gpu_cores for one in bins if one.gpu_cores and one.bandwidth_gbs == bandwidth)
    return {"bandwidth": bandwidth, "gpu_cores": hardware.gpu_cores or max(cores, default=None)}


@pytest.fixture
def mlx_device(request: pytest.FixtureRequest) -> Iterator[mx.Device]:
    """Runs the test once on each usable device, which is MLX's default device meanwhile."""
    from pytest_mlx.selection.gate import chosen_device

    name = chosen_device(request)
    import mlx.core as mx

    previous = mx.default_device()
    mx.set_default_device(mx.Device(getattr(mx, name)))
    yield mx.default_device()
    mx.set_default_device(previous)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "mlx_device" in metafunc.fixturenames:
        from pytest_mlx.selection.gate import parametrize_devices

        parametrize_devices(metafunc)
