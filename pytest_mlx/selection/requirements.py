"""What each marker asks of a machine, and the words for a machine that falls short."""

import functools
import importlib.metadata
import inspect
import math
import numbers
from collections.abc import Callable

import pytest

from pytest_mlx import values
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable
from pytest_mlx.machine.description import gpu_problem, short_name
from pytest_mlx.selection.specs import parse_specs
from pytest_mlx.selection.versions import parse_specifier, satisfies

BACKENDS = ("metal", "cuda", "cpu", "gpu")
# More than any machine has in the marker's unit: the author meant bytes, and the test would never run.
_MAX_AMOUNT = 1_000_000


def shortfall(
    mark: pytest.Mark, hardware: HardwareInfo, chips: ChipTable, device: str = "auto"
) -> str | None:
    """Why the machine does not meet the marker, or None. Raises ValueError for a malformed marker.

    `device` is the one that was chosen for the test, or "auto" for MLX's own choice.
    """
    if device == "auto":  # MLX chooses any GPU that it lists, even a broken one
        device = "gpu" if hardware.has_gpu or hardware.gpu_error else "cpu"
    checks: dict[str, Callable[..., str | None]] = {
        "requires_chip": functools.partial(_chip, chips),
        "requires_memory": _memory,
        "requires_gpu_cores": _gpu_cores,
        "requires_bandwidth": _bandwidth,
        "requires_backend": functools.partial(_backend, device),
        "requires_bare_metal": _bare_metal,
        "requires_macos": _macos,
        "requires_mlx": functools.partial(_mlx, device),
        "requires_nax": _nax,
        "requires_device": functools.partial(_device, device),
    }
    check = functools.partial(checks[mark.name], hardware)
    keywords = {name: value for name, value in mark.kwargs.items() if name != "reason"}
    reason = parse_reason(mark)
    signature = inspect.signature(check)
    try:
        signature.bind_partial(*mark.args, **keywords)  # first, so that a misspelt keyword is named
        signature.bind(*mark.args, **keywords)
    except TypeError as error:
        raise ValueError(str(error)) from None
    message = check(*mark.args, **keywords)
    return f"{message}: {reason}" if message and reason else message


def parse_reason(mark: pytest.Mark) -> str | None:
    if not isinstance(reason := mark.kwargs.get("reason"), str | None):
        raise ValueError(f"reason must be text, not {reason!r:.40}")
    return reason


def _chip(chips: ChipTable, hardware: HardwareInfo, /, *specs: object) -> str | None:
    wanted = parse_specs(_texts(specs, '"M3 Max"'), chips)
    if wanted.matches(hardware.chip):
        return None
    note = "" if hardware.apple_silicon else ", not an Apple Silicon Mac"
    return f"needs {wanted}; this is {short_name(hardware)}{note}"


def _memory(hardware: HardwareInfo, /, gb: object) -> str | None:
    return _at_least(_amount(gb, "GiB"), "GiB of memory", hardware, hardware.total_memory_gb)


def _gpu_cores(hardware: HardwareInfo, /, n: object) -> str | None:
    if not (cores := _amount(n, "cores")).is_integer():
        raise ValueError(f"{n!r} is not a whole number of cores")
    return _at_least(cores, "GPU cores", hardware, hardware.gpu_cores, hardware.min_gpu_cores)


def _bandwidth(hardware: HardwareInfo, /, gbs: object) -> str | None:
    found = (hardware.memory_bandwidth_gbs, hardware.min_bandwidth_gbs)
    return _at_least(_amount(gbs, "GB/s"), "GB/s", hardware, *found)


def _backend(device: str, hardware: HardwareInfo, /, *names: object) -> str | None:
    wanted = [values.parse_choice(name, BACKENDS) for name in _texts(names, '"metal"')]
    if not wanted:
        raise ValueError(f"name at least one of {', '.join(BACKENDS)}")
    problem = _cannot_run(device, hardware)
    if not problem and (hardware.backend in wanted or ("gpu" in wanted and hardware.has_gpu)):
        return None
    return f"needs the {' or '.join(wanted)} backend; {problem or f'this is {hardware.backend}'}"


def _device(device: str, hardware: HardwareInfo, /, name: object) -> str | None:
    wanted = values.parse_choice(name, ("gpu", "cpu"))
    problem = _cannot_run(device, hardware)
    if not problem and device == wanted:
        return None
    return f"needs the {wanted} as the default device; {problem or f'it is the {device}'}"


def _mlx(device: str, hardware: HardwareInfo, /, spec: object = None) -> str | None:
    wanted = None if spec is None else parse_specifier(spec)
    needs = f"needs MLX {spec}" if wanted else "needs MLX"
    if problem := _cannot_run(device, hardware):
        return f"{needs}; {problem}"
    # A simulated machine that names no MLX would install the project's.
    version = hardware.mlx_version or (_installed_mlx_version() if hardware.simulated else None)
    if wanted is None or satisfies(version, wanted):
        return None
    return f"{needs}; this is {version or 'an unknown version'}"


def _installed_mlx_version() -> str | None:
    return next((one.version for one in importlib.metadata.distributions(name="mlx")), None)


def _cannot_run(device: str, hardware: HardwareInfo) -> str | None:
    if hardware.backend is None:
        return hardware.mlx_error or "whether MLX runs here is unknown"
    return gpu_problem(hardware) if device == "gpu" and not hardware.has_gpu else None


def _macos(hardware: HardwareInfo, /, spec: object = None) -> str | None:
    wanted = None if spec is None else parse_specifier(spec)
    if not hardware.macos:
        found = hardware.system or "an unknown system"
    elif wanted is None or satisfies(hardware.os_version, wanted):
        return None
    else:
        found = f"macOS {hardware.os_version or 'of an unknown version'}"
    return f"needs macOS{f' {spec}' if wanted else ''}; this is {found}"


def _nax(hardware: HardwareInfo, /) -> str | None:
    if hardware.nax:
        return None
    note = "where that is unknown" if hardware.nax is None else "where MLX cannot use them"
    return f"needs the GPU's matrix units (NAX); this is {short_name(hardware)}, {note}"


def _bare_metal(hardware: HardwareInfo, /) -> str | None:
    if hardware.virtual is False:
        return None
    note = "" if hardware.virtual else ", which may be virtual"
    return f"needs bare metal; this is {short_name(hardware)}{note}"


def _at_least(
    needed: float, unit: str, hardware: HardwareInfo, figure: float | None, lowest: float | None = None
) -> str | None:
    found = figure if lowest is None else lowest
    if found is not None and found >= needed:
        return None
    if found is None:
        amount = "where that is unknown"
    else:
        # Rounded down, so that 15.999 does not read as the 16 that was asked for.
        amount = f"with {math.floor(found * 100) / 100:g}" + ("" if found == figure else " in its lowest bin")
    return f"needs {needed:g} {unit}; this is {short_name(hardware)}, {amount}"


def _amount(value: object, unit: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ValueError(f"{value!r:.40} is not a number of {unit}")
    if not 0 < (amount := values.parse_number(value)) < _MAX_AMOUNT:
        raise ValueError(f"{value!r:.40} is out of range for a number of {unit}")
    return amount


def _texts(arguments: tuple[object, ...], example: str) -> list[str]:
    for argument in arguments:
        if not isinstance(argument, str):
            raise ValueError(f"each argument must be text such as {example}, not {argument!r:.40}")
    return [argument for argument in arguments if isinstance(argument, str)]
