"""assert_close: comparing arrays, and containers of them, within a tolerance that suits the dtype."""

import dataclasses
import math
import numbers
import os
import sys
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# (rtol, atol), as in torch.testing.assert_close. Integers and booleans must be equal.
_TOLERANCES = {
    "bfloat16": (1.6e-2, 1e-5),
    "float16": (1e-3, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
}
_DOUBLE_TOLERANCE = (1e-7, 1e-7)
# TF32 rounds a product's inputs by up to 2**-10. This leaves room for a few products in a row.
_TF32_ERROR = 2**-7
_SHOWN_DIFFERENCES = 5


class _Array(NamedTuple):
    values: NDArray[Any]
    dtype: str | None  # None for Python's numbers, which take the other side's


def assert_close(
    actual: object, expected: object, rtol: float | None = None, atol: float | None = None
) -> None:
    """Raise AssertionError unless |actual - expected| <= atol + rtol * |expected| for every element.

    Each side is an MLX or NumPy array, a number, or lists, tuples, dicts and dataclasses of them.
    Shapes and dtypes must be equal: nothing is broadcast. NaN is close to nothing.
    A tolerance that is left out has the dtype's default.
    """
    __tracebackhide__ = True
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 <= tolerance < math.inf):
            raise ValueError(f"{name} must be a finite number that is not negative, not {tolerance!r:.40}")
    found = list(_differences(actual, expected, "actual", rtol, atol))
    if len(found) > _SHOWN_DIFFERENCES:
        found[_SHOWN_DIFFERENCES:] = [f"and {len(found) - _SHOWN_DIFFERENCES} more"]
    if found:
        raise AssertionError("\n".join(found))


def _differences(
    actual: object, expected: object, path: str, rtol: float | None, atol: float | None
) -> Iterator[str]:
    by_name = hasattr(actual, "_fields") and hasattr(expected, "_fields")
    (kind, parts), (wanted_kind, wanted) = _parts(actual, by_name), _parts(expected, by_name)
    if "array" in (kind, wanted_kind) and (ours := _array(actual)) and (theirs := _array(expected)):
        if difference := _array_difference(ours, theirs, rtol, atol):
            yield f"{path}: {difference}"
    elif kind != wanted_kind:
        yield f"{path} is of type {type(actual).__name__}, expected {type(expected).__name__}"
    elif kind == "value" and actual != expected:
        yield f"{path} is {actual!r:.80}, expected {expected!r:.80}"
    else:
        for step in wanted | parts:
            if step not in parts:
                yield f"{path}{step} is missing"
            elif step not in wanted:
                yield f"{path}{step} was not expected"
            else:
                yield from _differences(parts[step], wanted[step], path + step, rtol, atol)


def _parts(value: Any, by_name: bool) -> tuple[str, dict[str, object]]:
    """Return its kind, and its parts by the text that reaches each, such as "['bias']"."""
    if value is None or isinstance(value, str | bytes):
        return "value", {}
    if _is_mlx(value) or isinstance(value, np.ndarray | np.generic | int | float | complex):
        return "array", {}
    if isinstance(value, Mapping):
        return "mapping", {f"[{key!r}]": part for key, part in value.items()}
    if by_name:
        return "sequence", {f".{name}": part for name, part in value._asdict().items()}
    if isinstance(value, list | tuple):
        return "sequence", {f"[{index}]": part for index, part in enumerate(value)}
    if dataclasses.is_dataclass(type(value)):
        return "dataclass", {
            f".{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)
        }
    raise TypeError(
        f"assert_close cannot compare a {type(value)}: it takes MLX and NumPy arrays, numbers, "
        "and lists, tuples, dicts and dataclasses of them"
    )


def _is_mlx(value: object) -> bool:
    # If MLX is not loaded, there is no MLX array, and it need not even be installed.
    return "mlx.core" in sys.modules and isinstance(value, sys.modules["mlx.core"].array)


def _array(value: Any) -> _Array | None:
    """None unless it is an array, a number or nested lists of numbers."""
    if _is_mlx(value):
        mx = sys.modules["mlx.core"]
        dtype = str(value.dtype).rpartition(".")[2]
        readable = value.astype(mx.float32) if dtype == "bfloat16" else value  # NumPy has no bfloat16
        mx.eval(readable)  # here an error is raised; in NumPy's conversion it could end the process
        return _Array(np.asarray(readable), dtype)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            raise TypeError(f"assert_close compares numbers, not an array of {value.dtype}")
        return _Array(np.asarray(value), value.dtype.name)
    if _is_plain(value):
        values = np.array(value, object)  # NumPy's own types could round them
        if not any(isinstance(part, list | tuple) for part in values.flat):  # ragged lists stay lists
            return _Array(values, None)
    return None


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | complex)


def _array_difference(actual: _Array, expected: _Array, rtol: float | None, atol: float | None) -> str | None:
    ours, theirs = actual.values, expected.values
    if ours.shape != theirs.shape:
        return f"the shape is {ours.shape}, expected {theirs.shape}"
    if actual.dtype and expected.dtype and actual.dtype != expected.dtype:
        return f"the dtype is {actual.dtype}, expected {expected.dtype}"
    dtype = (
        actual.dtype
        or expected.dtype
        or np.result_type(*{*map(type, ours.flat), *map(type, theirs.flat), bool}).name
    )
    exact = dtype.startswith(("bool", "int", "uint"))
    default_rtol, default_atol = (0, 0) if exact else _TOLERANCES.get(dtype, _DOUBLE_TOLERANCE)
    rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol

    # Only unequal elements are widened, which also lets equal infinities pass.
    if ours.dtype != theirs.dtype:  # NumPy would round a large integer to compare it with a float
        unequal = np.flatnonzero(ours.astype(object) != theirs.astype(object))
    else:
        unequal = np.flatnonzero(ours != theirs)
    with np.errstate(all="ignore"):
        found, wanted = _widened(ours.flat[unequal], theirs.flat[unequal])
        error, size = np.abs(found - wanted).astype(float), np.abs(wanted).astype(float)
        wrong = ~(np.isfinite(error) & (error <= atol + rtol * size))
        places, error, relative = unequal[wrong], error[wrong], (error / size)[wrong]
    if not places.size:
        return None

    def largest(name: str, errors: NDArray[Any]) -> str:
        place = places[np.argmax(errors)]  # NaN counts as the largest
        index = tuple(map(int, np.unravel_index(place, ours.shape)))
        where = f" at index {index}" if index else ""
        return (
            f"  largest {name} error: {np.max(errors):.3g}{where}: "
            f"{ours.flat[place]!s}, expected {theirs.flat[place]!s}"
        )

    lines = [
        f"{places.size} of {ours.size} elements mismatch ({dtype}, rtol={rtol:g}, atol={atol:g})",
        largest("absolute", error),
        largest("relative", relative),
    ]
    # A product's error follows the size of its terms, not that of an element in which they cancel.
    sizes = np.abs(theirs.astype(complex))
    is_small = error.max() <= _TF32_ERROR * np.max(sizes, where=np.isfinite(sizes), initial=0)
    if dtype == "float32" and is_small and os.environ.get("MLX_ENABLE_TF32") != "0":
        lines.append(
            "  If this ran on an M5 or NVIDIA GPU, TF32 could be the cause: float32 products there keep "
            "about 3 digits. --mlx-tf32=off turns it off."
        )
    return "\n".join(lines)


def _widened(*sides: NDArray[Any]) -> list[NDArray[Any]]:
    """Return both sides in a type in which their difference neither overflows nor loses a large integer."""
    if any(side.dtype.kind in "iuO" and side.itemsize == 8 for side in sides):
        return [np.array([_unrounded(number) for number in side.tolist()], object) for side in sides]
    return [side.astype(np.result_type(side, np.float64)) for side in sides]


def _unrounded(number: complex) -> complex | Fraction:
    return Fraction(number) if isinstance(number, float) and math.isfinite(number) else number
