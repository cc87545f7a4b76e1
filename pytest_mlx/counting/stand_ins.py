"""Stand-ins for operations that MLX cannot export. They compute the same values from plain operations.

A fused kernel's stand-in passes each operand, and its result, through a mark: a reshape to a number of axes
that nothing else has, and back. Gradients pass the same marks, so the kernel and its VJP can both be found.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

import mlx.core as mx

from pytest_mlx.counting.evaluations import replaced
from pytest_mlx.measure.graph import Graph

RESULT = -1  # operands are marked by position
_AXES_OF_FIRST_OPERAND = 24
MARKED = frozenset({"CrossEntropy", "ScaledDotProductAttention"})
NEEDED_FOR = frozenset(
    {"Compiled", "Contiguous", "CrossEntropy", "CrossEntropyVJP", "ScaledDotProductAttentionVJP"}
)


@contextlib.contextmanager
def exportable(kinds: Collection[str]) -> Iterator[None]:
    """Inside, MLX builds none of these kinds of operation."""
    with contextlib.ExitStack() as stack:
        if _is_compiling():
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        if "Contiguous" in kinds:
            stack.enter_context(replaced(mx, "contiguous", lambda _: _contiguous))
        if "CrossEntropy" in kinds or "CrossEntropyVJP" in kinds:
            stack.enter_context(replaced(mx.fast, "cross_entropy", lambda _: _cross_entropy))
        differentiated = "ScaledDotProductAttentionVJP" in kinds
        if differentiated or ("ScaledDotProductAttention" in kinds and "Contiguous" in kinds):

            def attention(fused: Any, *arrays: mx.array, **options: Any) -> mx.array:
                # On CUDA, the kernel puts a Contiguous before its mask.
                needed = differentiated or isinstance(options.get("mask"), mx.array)
                known = options.keys() <= {"scale", "mask", "sinks", "stream", "force_fused"}
                return _attention(*arrays, **options) if needed and known else fused(*arrays, **options)

            name = "scaled_dot_product_attention"
            stack.enter_context(replaced(mx.fast, name, lambda fused: functools.partial(attention, fused)))
        yield


def _is_compiling() -> bool:
    """MLX has no getter, but a compiled function's body runs only once."""
    runs: list[None] = []

    @mx.compile
    def probe(x: mx.array) -> mx.array:
        runs.append(None)
        return x

    probe(probe(mx.array(0)))
    return len(runs) == 1


def _contiguous(array: mx.array, *_: object, **__: object) -> mx.array:
    stand_in: mx.array = mx.depends(array, [])
    return stand_in


def _cross_entropy(logits: mx.array, targets: mx.array, **_: object) -> mx.array:
    logits, targets = _marked(logits, 0).astype(mx.float32), _marked(targets.astype(mx.int32), 1)
    chosen = mx.take_along_axis(logits, targets[..., None], -1).squeeze(-1)
    return _marked(mx.logsumexp(logits, -1) - chosen, RESULT)


def _attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: Any = None, **_: object
) -> mx.array:
    dtype = (q.sum() + k.sum() + v.sum()).dtype
    q, k, v = (_marked(one.astype(dtype), position) for position, one in enumerate((q, k, v)))
    k, v = (mx.repeat(one, q.shape[1] // one.shape[1], 1) for one in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2)
    queries, keys = scores.shape[-2:]
    if isinstance(mask, mx.array):
        if mask.dtype == mx.bool_ and mx.cuda.is_available():  # its kernel takes only additive masks
            mask = mx.where(mask, mx.array(0, dtype), mx.array(-math.inf, dtype))
        mask = _marked(mask if mask.dtype == mx.bool_ else mask.astype(dtype), 3)
    elif mask == "causal":
        mask = mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)
    if isinstance(mask, mx.array):
        scores = mx.where(mask, scores, mx.finfo(dtype).min) if mask.dtype == mx.bool_ else scores + mask
    if sinks is not None:
        sinks = mx.broadcast_to(_marked(sinks.astype(dtype), 4)[:, None, None], (*scores.shape[:-1], 1))
        scores = mx.concatenate([scores, sinks], -1)
    return _marked(mx.softmax(scores, -1, precise=True)[..., :keys] @ v, RESULT)


def _marked(array: mx.array, position: int) -> mx.array:
    padding = (1,) * (_AXES_OF_FIRST_OPERAND + position - array.ndim)
    return array.reshape(padding + array.shape).reshape(array.shape)


def _mark_of(graph: Graph, name: str) -> tuple[int, str] | None:
    """If `name` has just passed a mark: the mark's position, and the array that went in."""
    node = graph.producers.get(name)
    if node is None or node.name != "Reshape":
        return None
    position = len(graph.specs[node.inputs[0]].shape) - _AXES_OF_FIRST_OPERAND
    inner = graph.producers.get(node.inputs[0])
    return (position, inner.inputs[0]) if inner and position >= RESULT else None


def marked_inputs(graph: Graph, names: list[str]) -> dict[int, str]:
    """By position, what went into the stand-in that made `names`. Empty if none did."""
    found: dict[int, str] = {}
    todo = [mark[1] for name in names if (mark := _mark_of(graph, name))]
    seen = set(todo)
    while todo:
        name = todo.pop()
        if mark := _mark_of(graph, name):
            found[mark[0]] = mark[1]
        elif node := graph.producers.get(name):
            todo += set(node.inputs) - seen
            seen.update(node.inputs)
    return found
