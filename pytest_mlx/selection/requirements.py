"""What each marker asks of a machine, and the words for a machine that falls short."""

import contextlib
import importlib.metadata
import inspect
import math
import numbers

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from pytest_mlx import values
from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable
from pytest_mlx.machine import gpu_problem, short_name
from pytest_mlx.selection.specs import parse_specs

XFAIL_OPTIONS = ("raises", "run", "strict")
_BACKENDS = ("metal", "cuda", "cpu", "gpu")
_CONDITIONS = ("chip", "backend", "device", "virtual", "macos", "mlx")
# More than any machine has in the marker's unit: the author meant bytes, and the test would never run.
_MAX_AMOUNT = 1_000_000


def shortfall(
    mark: pytest.Mark, hardware: HardwareInfo, chips: ChipTable, device: str = "auto"
) -> str | None:
    """Return why the marker skips a test or expects it to fail, or None. Raises ValueError if malformed.

    `device` is the one that was chosen for the test, or "auto" for MLX's own choice.
    """
    keywords = dict(mark.kwargs)
    reason = keywords.pop("reason", None)
    if not isinstance(reason, str | None):
        raise ValueError(f"reason must be text, not {reason!r:.40}")
    check = getattr(_Markers(hardware, chips, device), mark.name)
    signature = inspect.signature(check)
    try:
        signature.bind_partial(*mark.args, **keywords)  # first, so that a misspelt keyword is named
        signature.bind(*mark.args, **keywords)
    except TypeError as error:
        raise ValueError(error) from None
    message: str | None = check(*mark.args, **keywords)
    return f"{message}: {reason}" if message and reason else message


class _Markers:
    """A method for each marker, with that marker's name and arguments."""

    def __init__(self, hardware: HardwareInfo, chips: ChipTable, device: str) -> None:
        if device == "auto":  # MLX chooses any GPU that it lists, even a broken one
            device = "gpu" if hardware.has_gpu or hardware.gpu_error else "cpu"
        self.hardware, self.chips, self.device = hardware, chips, device
        self.name = short_name(hardware)
        self.problem = None  # why MLX cannot run on the device
        if not hardware.backend:
            self.problem = hardware.mlx_error or "whether MLX runs here is unknown"
        elif device == "gpu" and not hardware.has_gpu:
            self.problem = gpu_problem(hardware)

    def requires_chip(self, *specs: object) -> str | None:
        wanted = parse_specs(specs, self.chips)
        if wanted.matches(self.hardware.chip):
            return None
        note = "" if self.hardware.apple_silicon else ", not an Apple Silicon Mac"
        return f"needs {wanted}; this is {self.name}{note}"

    def requires_memory(self, gb: object) -> str | None:
        return self._at_least(gb, "GiB of memory", self.hardware.total_memory_gb)

    def requires_gpu_cores(self, n: object) -> str | None:
        values.parse_whole(n)
        return self._at_least(n, "GPU cores", self.hardware.gpu_cores, self.hardware.min_gpu_cores)

    def requires_bandwidth(self, gbs: object) -> str | None:
        return self._at_least(
            gbs, "GB/s", self.hardware.memory_bandwidth_gbs, self.hardware.min_bandwidth_gbs
        )

    def requires_backend(self, *names: object) -> str | None:
        wanted = [values.parse_choice(name, _BACKENDS) for name in names]
        if not wanted:
            raise ValueError(f"name at least one of {', '.join(_BACKENDS)}")
        backend = self.hardware.backend
        if not self.problem and (backend in wanted or ("gpu" in wanted and self.hardware.has_gpu)):
            return None
        return f"needs the {' or '.join(wanted)} backend; {self.problem or f'this is {backend}'}"

    def requires_device(self, name: object) -> str | None:
        wanted = values.parse_choice(name, ("gpu", "cpu"))
        if not self.problem and self.device == wanted:
            return None
        return f"needs the {wanted} as the default device; {self.problem or f'it is the {self.device}'}"

    def requires_mlx(self, spec: object = None) -> str | None:
        version = self.hardware.mlx_version
        if self.hardware.simulated and not version:  # it would install the project's
            with contextlib.suppress(ImportError):
                version = importlib.metadata.version("mlx")
        if _satisfies(version, spec) and not self.problem:
            return None
        found = self.problem or f"this is {version or 'an unknown version'}"
        return f"needs MLX {spec}; {found}" if spec else f"needs MLX; {found}"

    def requires_macos(self, spec: object = None) -> str | None:
        hardware = self.hardware
        if _satisfies(hardware.os_version, spec) and hardware.macos:
            return None
        found = hardware.system or "an unknown system"
        if hardware.macos:
            found = f"macOS {hardware.os_version or 'of an unknown version'}"
        return f"needs macOS {spec}; this is {found}" if spec else f"needs macOS; this is {found}"

    def requires_nax(self) -> str | None:
        if self.hardware.nax:
            return None
        note = "where that is unknown" if self.hardware.nax is None else "where MLX cannot use them"
        return f"needs the GPU's matrix units (NAX); this is {self.name}, {note}"

    def requires_bare_metal(self) -> str | None:
        if self.hardware.virtual is False:
            return None
        note = "" if self.hardware.virtual else ", which may be virtual"
        return f"needs bare metal; this is {self.name}{note}"

    def mlx_xfail(self, **keywords: object) -> str | None:
        return self.mlx_skipif(
            **{name: value for name, value in keywords.items() if name not in XFAIL_OPTIONS}
        )

    def mlx_skipif(self, **conditions: object) -> str | None:
        matches = {}
        # Through all of them: a malformed condition is an error even after one that does not match.
        for keyword, value in sorted(conditions.items()):
            name = values.parse_choice(keyword, _CONDITIONS)
            try:
                if value is not None:
                    matches[f"{name}={value!r}"] = self._matches(name, value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        if not matches:
            raise ValueError(f"give at least one of {', '.join(_CONDITIONS)}")
        return f"matches {', '.join(matches)}" if all(matches.values()) else None

    def _matches(self, name: str, value: object) -> bool:
        if name == "virtual":
            if not isinstance(value, bool):
                raise ValueError(f"must be True or False, not {value!r:.40}")
            return self.hardware.virtual is value
        check = getattr(self, f"requires_{name}")
        if name in ("macos", "mlx") and isinstance(value, bool):
            return (check() is None) is value
        if name in ("chip", "backend") and isinstance(value, list | tuple) and value:
            return check(*value) is None
        return check(value) is None

    def _at_least(
        self, amount: object, unit: str, figure: float | None, lowest: float | None = None
    ) -> str | None:
        if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
            raise ValueError(f"{amount!r:.40} is not a number of {unit}")
        needed = values.parse_number(amount)
        if not 0 < needed < _MAX_AMOUNT:
            raise ValueError(f"{amount!r:.40} is out of range for a number of {unit}")
        found = lowest or figure
        if found is None:
            return f"needs {needed:g} {unit}; this is {self.name}, where that is unknown"
        if found >= needed:
            return None
        shown = math.floor(found * 100) / 100  # so that 15.999 does not read as the 16 that was asked for
        note = "" if found == figure else " in its lowest bin"
        return f"needs {needed:g} {unit}; this is {self.name}, with {shown:g}{note}"


def _satisfies(version: str | None, spec: object) -> bool:
    """Match as pip does, except that a build from source, like 0.33.0.dev1, counts as its release."""
    if spec is None:
        return True
    specifier = None
    with contextlib.suppress(ValueError):
        specifier = SpecifierSet(str(spec))
    if not specifier:
        raise ValueError(
            f'{spec!r:.40} is not a version specifier such as ">=26.2", "==15.*" or ">=0.31,<0.33"'
        )
    try:
        return Version(version or "").base_version in specifier
    except ValueError:  # an unknown version satisfies nothing
        return False
