"""Fewer operations for a model's linear layers. Each output is the same sum as before.

Layers that take the same input, such as queries, keys and values, become one product. They keep their
weights, as views of the joint ones.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import mlx.core as mx
from mlx.nn.layers.distributed import AllToShardedLinear, QuantizedAllToShardedLinear
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear

# The names that mlx-lm's models give to layers with one input.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
# These types and no subclass: each of their arrays has a row for each output.
_LINEAR = (Linear, QuantizedLinear, AllToShardedLinear, QuantizedAllToShardedLinear)
# In a larger pass the device, not the host, sets the pace. A joint output would only raise peak memory,
# since no operation can reuse a part of it in place.
JOINT_TOKENS = 512
_active: ContextVar[bool] = ContextVar("fusion", default=False)


class _Transposed:
    """A `Linear` without the nodes that it adds to each graph: a transpose, and for one row two reshapes."""

    def __init__(self, layer: Any) -> None:
        self._bias = layer.get("bias")
        self._matrix = layer["weight"].T
        self._batch_of_one = self._matrix[None]

    def __call__(self, x: mx.array) -> mx.array:
        weight = self._batch_of_one if x.ndim == 3 and len(x) == 1 else self._matrix
        return x @ weight if self._bias is None else mx.addmm(self._bias, x, weight)


class Joint:
    """Computes all its members' outputs when the first of them is called."""

    def __init__(self, members: list[Any]) -> None:
        joint = copy.copy(members[0])
        self._cuts = list(accumulate(member["weight"].shape[0] for member in members[:-1]))
        self._input: mx.array | None = None
        self._outputs: dict[int, mx.array] = {}
        for name in list(joint):
            joint[name] = mx.concatenate([member[name] for member in members])
            for member, view in zip(members, mx.split(joint[name], self._cuts), strict=True):
                member[name] = view
        self.layers = [joint, *map(copy.copy, members)]
        self.product, *self._apart = (_Transposed(one) if type(one) is Linear else one for one in self.layers)
        for index, member in enumerate(members):
            _redirect(member, functools.partial(self._output, index))

    def _output(self, index: int, x: mx.array) -> mx.array:
        if x is not self._input or index not in self._outputs:
            if x.size > JOINT_TOKENS * x.shape[-1]:
                return self._apart[index](x)
            self._input, self._outputs = x, dict(enumerate(mx.split(self.product(x), self._cuts, axis=-1)))
        output = self._outputs.pop(index)
        if not self._outputs:
            self._input = None
        return output


def fuse(module: Any) -> list[Joint]:
    """Join the siblings that are stored alike. Nothing is evaluated."""
    joints = []
    for parent in module.modules():
        for names in SIBLINGS:
            members = [parent.get(name) for name in names]
            if all(type(member) in _LINEAR for member in members) and len(set(map(_format, members))) == 1:
                joints.append(Joint(members))
                vars(parent).setdefault("joints", {})[names] = joints[-1]
    for layer in module.modules():
        if type(layer) is Linear:
            _redirect(layer, _Transposed(layer))
    return joints


def side_by_side(parent: Any, names: tuple[str, ...], x: mx.array) -> Any:
    """The outputs of these siblings, joined along the last axis."""
    joint = vars(parent).get("joints", {}).get(names)
    if joint is None:
        return mx.concatenate([parent[name](x) for name in names], axis=-1)
    return joint.product(x)


@contextmanager
def active() -> Iterator[None]:
    """Outside this context, every layer runs as mlx-lm wrote it."""
    token = _active.set(True)
    try:
        yield
    finally:
        _active.reset(token)


def _format(layer: Any) -> object:
    arrays = tuple((name, array.dtype, array.shape[1:]) for name, array in layer.items())
    return type(layer), arrays, *(vars(layer).get(name) for name in ("group_size", "bits", "mode"))


def _redirect(layer: Any, call: Callable[[mx.array], mx.array]) -> None:
    stock: type = type(layer)
    layer.__class__, layer.fused_call = _redirecting(stock), call


@functools.cache
def _redirecting(stock: Any) -> type:
    def call(layer: Any, x: mx.array) -> Any:
        return layer.fused_call(x) if _active.get() else stock.__call__(layer, x)

    return type(stock.__name__, (stock,), {"__call__": call})
