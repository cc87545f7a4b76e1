"""Reading what a first call computes; and, once that is known to differ, where the difference begins."""

import contextlib
import dataclasses
import os
import re
import sys
import zlib
from array import ArrayType
from collections import Counter, deque
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from pytest_mlx.counting.count import count_first_call
from pytest_mlx.counting.lines import LineTracer
from pytest_mlx.counting.snapshot import Snapshot
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.counting.work import Work
from pytest_mlx.judge.outputs import compare_outputs
from pytest_mlx.measure.device import default_device_name
from pytest_mlx.measure.graph import dtype_name
from pytest_mlx.measure.intercept import intercepted, leaves
from pytest_mlx.measure.reach import find_arrays, namespace_of
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import FirstCall, Workload
from pytest_mlx.results.outputs import RETURNED, Output, Part, Parts
from pytest_mlx.results.records import DIFFERENT, Finding

_SAMPLE, _EXACT_SAMPLE = 1021, 65536  # the second is longer, to show where tokens part
_FILL = -9984  # -10,000 in bfloat16
_CHUNK = 2**18
_SIGNS = np.random.RandomState(0).choice([-1.0, 1.0], 2 * _CHUNK)
_MOST_PARTS, _MOST_MODULE_CALLS = 50_000, 2000
_CLOCK = re.compile(r"[._-](tps|time|sec|seconds|elapsed|latency|throughput|memory)([_-][^.]*)?$")
_NUMBER = int | float | complex | np.number | np.bool_


def first_output(
    workload: Workload, tolerance: float | None, locate: str = ""
) -> tuple[FirstCall, Work, Output]:
    """Call this in place of count_first_call(). `locate` is the verdict, if its place is wanted."""
    start = Snapshot(workload.passed()) if locate else None
    before = _checksums(_named(workload))
    # In MLX an array whose name begins with _ is no weight: the code under test has worked it out.
    inputs = {path: checksum for path, checksum in before.items() if not re.search(r"\._\w*$", path)}
    for name, value in workload.arguments.items():
        if not isinstance(value, mx.array) and (part := _part(value)):
            inputs[f"argument {name}"] = hash(tuple(part.sample))
    inputs["MLX's random state"] = hash(tuple(mx.random.state[0].tolist()))  # type: ignore[index]
    first, work = count_first_call(workload)

    named = _named(workload)
    after = _checksums(named)
    state = {path: named[path] for path in after if after[path] != before.get(path)}
    arrays = [*find_arrays(first.output), *map(named.__getitem__, after)]
    dtypes = work.dtypes | {dtype_name(one.dtype) for one in arrays}
    if default_device_name() == "gpu" and os.environ.get("MLX_ENABLE_TF32") != "0":
        dtypes |= {"float16"}  # TF32 has as many digits
    try:
        output = Output(_parts({RETURNED: first.output, **state}), inputs, dtypes, tolerance)
    except Exception as error:  # the function has worked, so this is not the user's failure
        output = Output(tolerance=tolerance, error=f"{error!r:.80}")
    if start and not start.obstacle():
        end = Snapshot(start.objects)
        start.restore()
        output = _located(output, workload, locate)
        end.restore()
    return first, work, output


def agreement(
    baseline: Workload, candidate: Workload, expected: Output, found: Output, seeds: Snapshot
) -> Finding:
    """Return whether compare()'s functions agree. They share their arguments, and no other state."""
    shared = {
        path: part
        for path, part in expected.parts.items()
        if path.startswith(RETURNED) or (path.startswith("argument") and path in found.parts)
    }
    expected = expected._replace(parts=shared, inputs={})
    finding = compare_outputs([found], [expected])
    if finding.status in DIFFERENT:
        # A second call shows a baseline that has changed the candidate's arguments, or is random.
        now, base = [found], [expected]
        for outputs, workload in ((base, baseline), (now, candidate)):
            seeds.restore()
            seeds = Snapshot([])
            workload.prepare_first()
            outputs.append(first_output(workload, None, finding.status)[2])
        finding = compare_outputs(now, base)
    return dataclasses.replace(finding, metric="agreement", fails=finding.status in DIFFERENT)


def _located(output: Output, workload: Workload, verdict: str) -> Output:
    """Call it again, uncompiled. Add the lines that are not finite, or else the modules' results."""
    paths = {id(one): path for path, one in _named(workload).items() if issubclass(type(one), Module)}
    calls, running, modules, non_finite = Counter[str](), {}, {}, dict[object, Any]()
    is_checking = False

    def check(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        nonlocal is_checking
        result = call(function, args, kwargs)
        if verdict == "broken" and not is_checking:
            is_checking = True
            with contextlib.suppress(ValueError, RuntimeError):  # mx.vmap's arrays have no values
                for test in (mx.isnan, mx.isinf):
                    if any(test(array).any() for array in leaves(result)):
                        site = LineTracer().here().sites[0]
                        non_finite.setdefault((test.__name__, site.function, site.source), site)
            is_checking = False
        return result

    def see(frame: FrameType, event: str, result: object) -> None:
        if frame.f_code.co_name != "__call__" or id(module := frame.f_locals.get("self")) not in paths:
            return
        with contextlib.suppress(ValueError, RuntimeError):
            if event == "call" and calls.total() < _MOST_MODULE_CALLS:
                name = f"{paths[id(module)]} ({type(module).__name__})"
                calls[name] += 1
                given = {key: part for key, one in frame.f_locals.items() if (part := _part(one))}
                running[frame] = (name, calls[name]), given
            elif event == "return" and frame in running:
                key, given = running.pop(frame)
                modules[key] = given, _parts({RETURNED: leaves(result)})

    previous = sys.getprofile()
    with contextlib.suppress(Exception), exportable(()), intercepted(check):  # the verdict stands anyway
        sys.setprofile(see if verdict == "changed" else None)
        workload.invoke()
    sys.setprofile(previous)
    return output._replace(modules=modules, non_finite=non_finite)


def _named(workload: Workload) -> dict[str, Any]:
    """Return all that a call can reach, by paths that are the same in every process."""
    reach, uses, named = workload.reach(), Counter[str](), {}
    paths = {id(namespace_of(owner)[name]): f"global {name}" for owner, name in reach.variables}
    paths |= {id(value): f"argument {name}" for name, value in workload.arguments.items()}
    for one in reach.objects:
        path = paths.get(id(one), type(one).__name__)
        uses[path] += 1
        if uses[path] > 1:
            path += f"#{uses[path]}"
        named[path] = one
        for step, child in _children(one):
            paths.setdefault(id(child), f"{path}.{step}")
    return named


def _children(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)  # isinstance() would wake a lazy proxy
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list | tuple):
        return enumerate(value)
    if dataclasses.is_dataclass(kind):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(kind)]
    with contextlib.suppress(AttributeError):
        return list(object.__getattribute__(value, "__dict__").items())
    return ()


def _checksums(named: dict[str, Any]) -> dict[str, int]:
    """Sum each row's bits on the device, which is exact and takes one pass. Wider ones would wrap around."""
    sums = {}
    for path, one in named.items():
        if type(one) is mx.array and one.size:
            with mx.stream(mx.cpu if one.dtype == mx.float64 else mx.default_device()):
                sums[path] = one[None].view(mx.uint16 if one.itemsize > 1 else mx.uint8).sum(-1)
    taken = set(map(id, evaluate(list(sums.values()))))
    return {
        path: zlib.crc32(np.asarray(total).tobytes()) for path, total in sums.items() if id(total) in taken
    }


def _parts(roots: dict[str, Any]) -> Parts:
    parts: dict[str, Part] = {}

    def add(path: str, value: Any, holders: tuple[int, ...]) -> None:
        if len(parts) > _MOST_PARTS:
            raise ValueError(f"it has over {_MOST_PARTS:,} parts")
        if part := _part(value):
            if not (isinstance(value, int | float) and _CLOCK.search(path)):
                parts[path] = part
        elif id(value) not in holders and not isinstance(value, type | ModuleType):
            for step, child in _children(value) or enumerate(find_arrays(value)):
                add(f"{path}.{step}", child, (*holders, id(value)))

    with mx.stream(mx.cpu):  # which takes every type
        for path, value in roots.items():
            add(path, value, ())
    return parts


def _part(value: Any) -> Part | None:
    """Fold numbers into a short vector, with random signs. This CountSketch keeps the size of an error."""
    array = value
    # A path is left out, since each side has folders of its own.
    if isinstance(value, str | bytes) and not (os.path.isabs(value) and os.path.exists(value)):  # noqa: PTH110, PTH117
        array = np.array(list(value if isinstance(value, bytes) else map(ord, value)), int)
    elif isinstance(value, _NUMBER) or (
        type(value) in (list, deque) and all(isinstance(one, _NUMBER) for one in value)
    ):
        array = np.array(value)
    if not (isinstance(array, mx.array) or (isinstance(array, np.ndarray) and array.dtype.kind in "biufc")):
        return None

    is_exact = not re.search("float|complex", str(array.dtype))
    flat = array.reshape(-1)
    width = min(flat.size, _EXACT_SAMPLE if is_exact else _SAMPLE)
    sample, nans, infinities, fills = np.zeros(width), 0, 0, 0
    for shift, start in enumerate(range(0, flat.size, _CHUNK)):
        chunk = flat[start : start + _CHUNK]
        if isinstance(chunk, mx.array):
            chunk = chunk.astype(mx.float32) if chunk.dtype == mx.bfloat16 else chunk  # NumPy lacks it
            mx.eval(chunk)  # here an error is raised; in NumPy's conversion it could end the process
        values = np.asarray(chunk) * 1.0
        is_fill = _is_fill(values)
        fills += int(is_fill.sum())
        values = np.where(is_fill, 0, values) * _SIGNS[shift : shift + chunk.size]
        if not np.isfinite(values).all():
            nans, infinities = nans + int(np.isnan(values).sum()), infinities + int(np.isinf(values).sum())
            values = np.nan_to_num(values, posinf=0, neginf=0)
        sample = sample + np.pad(values, (0, -chunk.size % width)).reshape(-1, width).sum(0)
    return Part(
        array.shape,
        nans,
        infinities,
        ArrayType("d", sample.tobytes()),
        is_exact,
        isinstance(value, float),
        fills,
    )


def _is_fill(values: np.ndarray) -> np.ndarray:
    """A mask's fill, such as -1e9, would hide any error in the values beside it."""
    is_fill = np.isfinite(values) & (values.real <= _FILL)
    return is_fill & (is_fill.any() and 0 < np.abs(values[~is_fill]).max(initial=0) < -_FILL / 10)  # type: ignore[no-any-return]
