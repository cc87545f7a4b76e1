"""The devices that the mlx_device fixture runs a test on. They are real even in a simulated run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_mlx import values
from pytest_mlx.compat.metafunc import fixture_definitions, is_parametrized
from pytest_mlx.machine.current import real_machine, stopping_on_usage_error
from pytest_mlx.machine.description import gpu_problem, mlx_problem
from pytest_mlx.options import get_options
from pytest_mlx.selection.outcomes import hardware_reason

if TYPE_CHECKING:
    import mlx.core as mx

_FIXTURE = "mlx_device"
_DEVICES = ("gpu", "cpu")


def parametrize(metafunc: pytest.Metafunc) -> None:
    if _is_overridden(metafunc) or is_parametrized(metafunc, _FIXTURE):
        return
    config = metafunc.config
    try:
        hardware = real_machine(config)
    except pytest.UsageError:
        return  # the fixture reports it, once
    if (wanted := get_options(config).device) != "auto":
        names = [wanted]
    else:
        # A GPU that should work shows a skip, or half of the test would go missing in silence.
        expects_gpu = hardware.has_gpu or hardware.apple_silicon or hardware.gpu_error
        names = list(_DEVICES) if expects_gpu else ["cpu"]
    cases = []
    for name in names:
        reason = _unusable(config, name)
        cases.append(pytest.param(name, marks=[pytest.mark.skip(reason=reason)] if reason else []))
    metafunc.parametrize(_FIXTURE, cases, indirect=True)


def _unusable(config: pytest.Config, name: str) -> str | None:
    hardware = real_machine(config)
    reason = mlx_problem(hardware) or (
        gpu_problem(hardware) if name == "gpu" and not hardware.has_gpu else None
    )
    return reason and hardware_reason(config, reason)


def _is_overridden(metafunc: pytest.Metafunc) -> bool:
    """Whether the project has an mlx_device fixture of its own that does not build on ours."""
    if (definitions := fixture_definitions(metafunc, _FIXTURE)) is None:
        return False
    for definition in reversed(definitions):
        if definition.func.__module__.startswith("pytest_mlx."):
            return False
        if _FIXTURE not in definition.argnames:
            break
    return True


@contextlib.contextmanager
def default_device(request: pytest.FixtureRequest) -> Iterator[mx.Device]:
    with stopping_on_usage_error(request.session):
        real_machine(request.config)
    if not hasattr(request, "param"):
        pytest.fail(
            "mlx_device runs a test once a device, so it must be an argument of a pytest test or fixture; "
            "unittest methods and getfixturevalue cannot be parametrized",
            pytrace=False,
        )
    name = values.parse_choice(request.param, _DEVICES)
    if reason := _unusable(request.config, name):
        pytest.skip(reason)
    import mlx.core as mx

    previous = mx.default_device()
    mx.set_default_device(mx.Device(mx.gpu if name == "gpu" else mx.cpu))
    try:
        yield mx.default_device()
    finally:
        mx.set_default_device(previous)
