"""The devices that the mlx_device fixture runs a test on. They are real even in a simulated run."""

import pytest

from pytest_mlx import values
from pytest_mlx.compat import is_ours_to_parametrize
from pytest_mlx.machine.current import real_machine, stopping_on_usage_error
from pytest_mlx.machine.description import gpu_problem, mlx_problem
from pytest_mlx.options import get_options
from pytest_mlx.selection.gate import hardware_reason

_DEVICES = ("gpu", "cpu")


def parametrize(metafunc: pytest.Metafunc) -> None:
    if not is_ours_to_parametrize(metafunc, "mlx_device"):
        return
    config = metafunc.config
    try:
        hardware = real_machine(config)
    except pytest.UsageError:
        return  # the fixture reports it, once
    wanted = get_options(config).device
    # A GPU that should work shows a skip, or half of the test would go missing in silence.
    if wanted == "auto" and not (hardware.has_gpu or hardware.apple_silicon or hardware.gpu_error):
        wanted = "cpu"
    cases = []
    for name in _DEVICES:
        if wanted in ("auto", name):
            reason = _unusable(config, name)
            cases.append(pytest.param(name, marks=pytest.mark.skip(reason) if reason else ()))
    metafunc.parametrize("mlx_device", cases, indirect=True)


def chosen_device(request: pytest.FixtureRequest) -> str:
    """Return this case's device, "gpu" or "cpu". Skip the test if it cannot be used."""
    with stopping_on_usage_error(request.session):
        real_machine(request.config)
    if not hasattr(request, "param"):
        pytest.fail(
            "mlx_device runs a test once a device, so it must be an argument of a pytest test or fixture; "
            "unittest methods and getfixturevalue cannot be parametrized",
            pytrace=False,
        )
    name = values.parse_choice(request.param, _DEVICES)
    reason = _unusable(request.config, name)
    if reason:
        pytest.skip(reason)
    return name


def _unusable(config: pytest.Config, name: str) -> str | None:
    hardware = real_machine(config)
    reason = mlx_problem(hardware)
    if not reason and name == "gpu" and not hardware.has_gpu:
        reason = gpu_problem(hardware)
    return reason and hardware_reason(config, reason)
