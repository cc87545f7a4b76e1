"""The devices that the mlx_device fixture runs a test on. They are real even in a simulated run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from pytest_mlx import values
from pytest_mlx.machine import gpu_problem, mlx_problem, real_machine

if TYPE_CHECKING:
    import mlx.core as mx

_FIXTURE = "mlx_device"
_DEVICES = ("gpu", "cpu")


def parametrize(metafunc: pytest.Metafunc, wanted: str) -> None:
    if _is_overridden(metafunc) or any(_FIXTURE in call.params for call in metafunc._calls):
        return
    hardware = real_machine(metafunc.config)
    problem = mlx_problem(hardware)
    if wanted != "auto":
        names = [wanted]
    else:
        # A Mac without its GPU shows a skip, since half of the test would go missing in silence.
        names = ["gpu", "cpu"] if hardware.has_gpu or hardware.apple_silicon else ["cpu"]
    cases = []
    for name in names:
        reason = problem or (gpu_problem(hardware) if name == "gpu" and not hardware.has_gpu else None)
        cases.append(pytest.param(name, marks=[pytest.mark.skip(reason=reason)] if reason else []))
    metafunc.parametrize(_FIXTURE, cases, indirect=True)


def _is_overridden(metafunc: pytest.Metafunc) -> bool:
    """Whether the project has an mlx_device fixture of its own that does not build on ours."""
    for definition in reversed(metafunc._arg2fixturedefs.get(_FIXTURE, ())):
        if definition.func.__module__.startswith("pytest_mlx."):
            return False
        if _FIXTURE not in definition.argnames:
            break
    return True


@contextlib.contextmanager
def default_device(request: pytest.FixtureRequest) -> Iterator[mx.Device]:
    if not hasattr(request, "param"):
        pytest.fail(
            "mlx_device runs a test once a device, so it must be an argument of a pytest test or fixture; "
            "unittest methods and getfixturevalue cannot be parametrized",
            pytrace=False,
        )
    name = values.parse_choice(request.param, _DEVICES)
    hardware = real_machine(request.config)
    if problem := mlx_problem(hardware):
        pytest.skip(problem)
    if name == "gpu" and not hardware.has_gpu:
        pytest.skip(gpu_problem(hardware))
    import mlx.core as mx

    previous = mx.default_device()
    mx.set_default_device(mx.Device(mx.gpu if name == "gpu" else mx.cpu))
    try:
        yield mx.default_device()
    finally:
        mx.set_default_device(previous)
