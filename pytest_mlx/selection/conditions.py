"""mlx_skipif and mlx_xfail, which apply where all of their conditions match."""

from collections.abc import Callable

import pytest

from pytest_mlx.hardware import HardwareInfo
from pytest_mlx.hardware.chips import ChipTable
from pytest_mlx.selection.requirements import parse_reason, shortfall

CONDITIONS = ("chip", "backend", "device", "virtual", "macos", "mlx")
XFAIL_OPTIONS = ("raises", "run", "strict")
_Meets = Callable[..., bool]


def reason_if_matched(mark: pytest.Mark, hardware: HardwareInfo, chips: ChipTable, device: str) -> str | None:
    """What to report if the marker applies here, else None. Raises ValueError for a malformed marker."""
    _check_arguments(mark)
    reason = parse_reason(mark)

    def meets(name: str, *arguments: object) -> bool:
        requirement = getattr(pytest.mark, f"requires_{name}").with_args(*arguments).mark
        return shortfall(requirement, hardware, chips, device) is None

    given = {name: mark.kwargs[name] for name in CONDITIONS if mark.kwargs.get(name) is not None}
    if not given:
        raise ValueError(f"give at least one of {', '.join(CONDITIONS)}")
    # A list, not a generator: a malformed condition is an error even after one that does not match.
    matches = [_matches(name, value, hardware, meets) for name, value in given.items()]
    if not all(matches):
        return None
    matched = "matches " + ", ".join(f"{name}={value!r}" for name, value in given.items())
    return f"{matched}: {reason}" if reason else matched


def as_xfail(mark: pytest.Mark, reason: str) -> pytest.MarkDecorator:
    options = {name: mark.kwargs[name] for name in XFAIL_OPTIONS if name in mark.kwargs}
    return pytest.mark.xfail(reason=reason, **options)


def _check_arguments(mark: pytest.Mark) -> None:
    if mark.args:
        raise ValueError(f'it takes only keywords, such as chip="M1*", not {mark.args[0]!r:.40}')
    known = (*CONDITIONS, "reason", *(XFAIL_OPTIONS if mark.name == "mlx_xfail" else ()))
    for name in mark.kwargs:
        if name not in known:
            raise ValueError(f"{name!r:.40} is not one of its keywords: {', '.join(known)}")


def _matches(name: str, value: object, hardware: HardwareInfo, meets: _Meets) -> bool:
    try:
        if name == "virtual":
            if not isinstance(value, bool):
                raise ValueError(f"must be True or False, not {value!r:.40}")
            return hardware.virtual is value
        if name in ("macos", "mlx") and isinstance(value, bool):
            return meets(name) is value
        if name in ("chip", "backend") and isinstance(value, list | tuple) and value:
            return meets(name, *value)
        return meets(name, value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
