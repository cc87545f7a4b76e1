"""Stand-ins for operations that MLX cannot export. They compute the same values from plain operations.

A fused kernel's stand-in passes each operand, and its result, through a mark: a reshape to a number of axes
that nothing else has, and back. Gradients pass the same marks, so the kernel and its VJP can both be found.
"""

import contextlib
import gc
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from pytest_mlx.measure.graph import Graph
from pytest_mlx.measure.intercept import intercepted, leaves

RESULT = -1  # operands are marked by position
_AXES_OF_FIRST_OPERAND = 24
MARKED = frozenset({"CrossEntropy", "GroupedMM", "ScaledDotProductAttention"})
NEEDED_FOR = {
    "Compiled",
    "Contiguous",
    "CrossEntropy",
    "CrossEntropyVJP",
    "CustomTransforms",
    "GroupedMM",
    "ScaledDotProductAttentionVJP",
}


@contextlib.contextmanager
def exportable(kinds: Collection[str]) -> Iterator[None]:
    """Inside, MLX builds none of these kinds of operation."""
    stand_ins: dict[object, Callable[..., Any]] = {}
    if "Contiguous" in kinds:
        stand_ins[mx.contiguous] = _contiguous
    if "CrossEntropy" in kinds or "CrossEntropyVJP" in kinds:
        stand_ins[mx.fast.cross_entropy] = _cross_entropy
    if "GroupedMM" in kinds:
        stand_ins[vars(mx)["grouped_mm"]] = _grouped_mm
    if "CustomTransforms" in kinds:
        stand_ins[mx.checkpoint] = _checkpoint
        stand_ins[mx.custom_function.__call__] = _custom_function

    def hook(call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if function in stand_ins:
            return stand_ins[function](*args, **kwargs)
        if function is mx.fast.scaled_dot_product_attention and _needs_plain_attention(kinds, kwargs):
            return _attention(*args, **kwargs)
        return call(function, args, kwargs)

    was_compiling = _is_compiling()
    mx.disable_compile()
    try:
        with intercepted(hook):
            yield
    finally:
        if was_compiling:
            mx.enable_compile()


def _needs_plain_attention(kinds: Collection[str], options: dict[str, Any]) -> bool:
    if not options.keys() <= {"scale", "mask", "sinks", "stream", "force_fused"}:
        return False
    # On CUDA, the kernel puts a Contiguous before its mask.
    copies_mask = "Contiguous" in kinds and isinstance(options.get("mask"), mx.array)
    return "ScaledDotProductAttentionVJP" in kinds or (copies_mask and "ScaledDotProductAttention" in kinds)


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


def _checkpoint(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The values come from one call and the gradient from a second, as a checkpoint's do."""

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        inputs, first = leaves([args, kwargs]), leaves(fun(*args, **kwargs))
        forward = _custom_transforms(list(map(mx.stop_gradient, first)), inputs, first)
        args, kwargs = _with_arrays([args, kwargs], mx.depends(inputs, forward))
        second = fun(*args, **kwargs)
        return _with_arrays(second, _custom_transforms(leaves(second), inputs, first))

    return checkpointed


def _custom_function(function: mx.custom_function, /, *args: Any, **kwargs: Any) -> Any:
    """Only MLX can apply the function's own gradient. A view has none, so none is taken by mistake."""
    fun, *transforms = (one for one in gc.get_referents(function) if one is not type(function))
    output = fun(*args, **kwargs)
    if not transforms:
        return output
    arrays = leaves(output)
    views = [array.flatten().view(mx.bool_).view(array.dtype).reshape(array.shape) for array in arrays]
    return _with_arrays(output, _custom_transforms(views, leaves([args, kwargs]), arrays))


def _custom_transforms(values: list[mx.array], inputs: list[mx.array], outputs: list[mx.array]) -> Any:
    """Return `values`, from an operation whose last inputs are those of a CustomTransforms."""
    return mx.depends(values, [mx.stop_gradient(array) for array in (*inputs, *outputs)])


def _with_arrays(tree: Any, arrays: list[mx.array]) -> Any:
    remaining = iter(arrays)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, mx.array) else leaf, tree)


def _grouped_mm(a: mx.array, b: mx.array, /, *, token_offsets: mx.array, **_: object) -> mx.array:
    dtype = mx.result_type(a, b)
    a, b = _marked(a.astype(dtype), 0), _marked(b.astype(dtype), 1)
    starts = _marked(token_offsets.astype(mx.int32), 2)
    groups = mx.sum(mx.arange(len(a))[:, None] >= starts[1 : len(b)], 1)
    return _marked(mx.gather_mm(a[:, None], b, rhs_indices=groups).squeeze(1), RESULT)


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
    shape, _ = graph.specs[node.inputs[0]]
    position = len(shape) - _AXES_OF_FIRST_OPERAND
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
