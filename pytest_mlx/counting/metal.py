"""Building Metal's graph on a CPU.

Where Metal has one kernel, a CPU has a chain of plain operations. The chain stays, since it gives the values,
and is marked so that it is read as the kernel.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map
from packaging.version import Version

from pytest_mlx.counting.lines import LineTracer
from pytest_mlx.counting.work import METAL, Weights
from pytest_mlx.measure.intercept import (
    call_function,
    hidden_copy,
    intercepted,
    is_gradient,
    is_transform,
    leaves,
)
from pytest_mlx.measure.kernel_marks import FILLER, RESULT, bracketed, tagged

__tracebackhide__ = True
_KERNELS = {
    id(vars(mx.fast).get(function) or vars(mx).get(function)): kind
    for function, kind in {
        "rms_norm": "RMSNorm",
        "layer_norm": "LayerNorm",
        "rope": "RoPE",
        "scaled_dot_product_attention": "ScaledDotProductAttention",
        "cross_entropy": "CrossEntropy",
        "gated_delta_update": "GatedDeltaUpdate",
        "quantize": "Quantize",
        "dequantize": "Quantize",
    }.items()
}
_PROMOTING = ("RMSNorm", "LayerNorm", "ScaledDotProductAttention")  # they convert their operands first
# The head sizes of queries and values that Metal's attention fuses, from MLX's
# backend/metal/scaled_dot_product_attention.cpp. tests/counting/test_metal_on_gpu.py checks them on a Mac.
_FEW_QUERIES, _MOST_GROUPED_QUERIES, _QUERIES_FOR_NAX = 8, 32, 1024
_FUSED_FOR_FEW = {(64, 64), (96, 64), (96, 96), (128, 128), (192, 128), (256, 256)}
_FUSED_FOR_MANY = {(64, 64), (72, 72), (80, 80), (96, 64), (96, 96), (128, 128)}
_FUSED_IF_FORCED = {(192, 192), (256, 256)}
_FUSES_GRADIENT = Version(mx.__version__) >= Version("0.32.5")  # type: ignore[attr-defined]


def why_unfused(
    q: mx.array, k: mx.array, v: mx.array, options: dict[str, Any], in_gradient: bool, nax: bool
) -> str | None:
    """Return why Metal runs this attention as plain operations; None if it has a kernel for it."""
    (_, heads, queries, size), (_, groups, keys, _) = q.shape, k.shape
    sizes, mask = (size, v.shape[-1]), options.get("mask")
    is_few, is_causal = queries <= _FEW_QUERIES, isinstance(mask, str)
    fused = _FUSED_FOR_FEW if is_few else _FUSED_FOR_MANY
    if options.get("force_fused") or in_gradient:
        fused = fused | _FUSED_IF_FORCED
    elif nax and mask is not None and queries >= _QUERIES_FOR_NAX:
        fused = fused | {(256, 256)}
    if in_gradient and (is_few or isinstance(mask, mx.array) or not _FUSES_GRADIENT):
        return "its gradient is fused only for over 8 queries, no array mask and MLX 0.32.5 or later"
    if sizes not in fused:
        return f"it has no kernel for head size {size}, value size {sizes[1]} and query length {queries}"
    if queries > keys and (is_few or is_causal):
        return "there are more queries than keys"
    if is_few and queries * heads > _MOST_GROUPED_QUERIES * groups:
        return f"over {_MOST_GROUPED_QUERIES} queries share a head of keys"
    return None


class MetalGraph:
    """While one is active, counts are of Metal's graph and have its weights."""

    active: "MetalGraph | None" = None

    def __init__(
        self,
        weights: Weights = METAL,
        nax: bool = False,
        have_values: Callable[[list[mx.array]], bool] = lambda arrays: True,
    ) -> None:
        self.weights, self._nax, self._have_values = weights, nax, have_values
        self.refused: dict[str, None] = {}  # the lines that asked for Metal, and were told no
        self.unfused: dict[str, str] = {}  # why, by the line of an attention
        self._thread = threading.local()
        self._blanks: dict[object, Any] = {}  # the results of kernels that have no values, by their arguments

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        outer, MetalGraph.active = MetalGraph.active, self
        try:
            with intercepted(self._hook):
                yield
        finally:
            MetalGraph.active = outer

    def _hook(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if kind := _KERNELS.get(id(function)):
            return self._kernel(kind, call, function, args, kwargs)
        if is_transform(function):
            self._transforms.append(function)
            try:
                return call(function, args, kwargs)
            finally:
                self._transforms.pop()
        result = call(function, args, kwargs)
        if (
            result is False
            and self.weights is METAL
            and (function is mx.metal.is_available or (function is mx.Device.__eq__ and args[-1] is mx.gpu))
        ):
            # MLX's own loss asks in order to use a kernel that a CPU has as a chain.
            callers = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe()))
            if "mlx.nn.losses" in callers:
                return True
            self.refused[LineTracer().here().line] = None
        return result

    @property
    def _transforms(self) -> list[object]:
        """Those that are tracing on this thread."""
        return vars(self._thread).setdefault("transforms", [])  # type: ignore[no-any-return]

    def _kernel(self, kind: str, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("stream") is mx.cpu:
            return call(function, args, kwargs)
        options, kwargs = kwargs, dict(kwargs)
        kwargs.pop("force_fused", None)  # a CPU cannot
        given = [*args, *kwargs.values()]
        operands = leaves(given)
        is_hollow = not (self._transforms or self._have_values(operands))
        # The chain is built first, for MLX's own errors. If no values are needed, one serves all the layers.
        key = is_hollow and (id(function), *options, *map(_form, [*args, *options.values()]))
        result = self._blanks.get(key)
        if result is None:
            result = call(function, args, kwargs)
        if kind == "ScaledDotProductAttention":
            q, k, v = named = [*args, *(kwargs[name] for name in "qkv"[len(args) :])]
            operands = leaves([named, kwargs.get("mask"), kwargs.get("sinks")])
            if why := why_unfused(q, k, v, options, any(map(is_gradient, self._transforms)), self._nax):
                self.unfused[LineTracer().here().line] = why
                return result
        if is_hollow and key not in self._blanks:
            result = self._blanks[key] = tree_map(_blank, result)
        converted = operands
        if kind in _PROMOTING:
            dtype = result.dtype
            converted = [one if one.dtype in (dtype, mx.bool_) else one.astype(dtype) for one in operands]
        if not self._transforms:
            return tagged(kind, result, converted)
        marked = [bracketed(one, position) for position, one in enumerate(converted)]
        for position, one in enumerate(given):
            if isinstance(one, mx.array):
                given[position] = marked.pop(index := list(map(id, operands)).index(id(one)))
                del operands[index]
        result = call(function, given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))
        if isinstance(result, mx.array):
            return bracketed(result, RESULT, kind)
        return [bracketed(one, RESULT, kind) for one in result]


def _form(argument: object) -> object:
    return (argument.shape, argument.dtype) if isinstance(argument, mx.array) else repr(argument)


def _blank(like: mx.array) -> mx.array:
    """Return an evaluated array of that form, which takes no memory and is no call's state."""
    array = call_function(mx.broadcast_to, _filler(like.dtype), like.shape)
    call_function(mx.eval, array)
    return hidden_copy(array)


@functools.cache
def _filler(dtype: mx.Dtype) -> mx.array:
    return hidden_copy(call_function(mx.full, (), FILLER, dtype))
