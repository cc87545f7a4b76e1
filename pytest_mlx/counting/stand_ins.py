"""Stand-ins for operations that MLX cannot export. They compute the same values from plain operations.

A fused kernel's stand-in passes each operand, and its result, through a mark: a reshape to a number of axes
that nothing else has, and back. Gradients pass the same marks, so the kernel and its VJP can both be found.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from pytest_mlx.counting.evaluations import replaced
from pytest_mlx.measure.graph import Graph, UnreadableError

RESULT = -1  # operands are marked by position
_AXES_OF_FIRST_OPERAND = 24
MARKED = frozenset({"CrossEntropy", "GroupedMM", "ScaledDotProductAttention"})
NEEDED_FOR = frozenset(
    {
        *("Compiled", "Contiguous", "CrossEntropy", "CrossEntropyVJP", "CustomTransforms", "GroupedMM"),
        "ScaledDotProductAttentionVJP",
    }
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
        if "GroupedMM" in kinds:
            stack.enter_context(replaced(mx, "grouped_mm", lambda _: _grouped_mm))
        if "CustomTransforms" in kinds:
            stack.enter_context(replaced(mx, "checkpoint", lambda _: _checkpoint))
            stack.enter_context(_plain_custom_functions())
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


def _checkpoint(fun: Callable[..., Any]) -> Callable[..., Any]:
    """The values come from one call and the gradient from a second, as a checkpoint's do."""

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        inputs, first = _arrays([args, kwargs]), _arrays(fun(*args, **kwargs))
        forward = _custom_transforms(list(map(mx.stop_gradient, first)), inputs, first)
        args, kwargs = _with_arrays([args, kwargs], mx.depends(inputs, forward))
        second = fun(*args, **kwargs)
        return _with_arrays(second, _custom_transforms(_arrays(second), inputs, first))

    return checkpointed


@contextlib.contextmanager
def _plain_custom_functions() -> Iterator[None]:
    original = vars(mx.custom_function)["__call__"]
    mx.custom_function.__call__ = _custom_function  # type: ignore[method-assign,assignment]
    try:
        yield
    except ValueError as error:
        if "Not implemented for View" in str(error):
            raise UnreadableError("MLX gives no shapes for a gradient through mx.custom_function") from None
        raise
    finally:
        mx.custom_function.__call__ = original  # type: ignore[method-assign]


def _custom_function(function: mx.custom_function, /, *args: Any, **kwargs: Any) -> Any:
    """Only MLX can apply the function's own gradient. A view has none, so none is taken by mistake."""
    fun, *transforms = (one for one in gc.get_referents(function) if one is not type(function))
    output = fun(*args, **kwargs)
    if not transforms:
        return output
    arrays = _arrays(output)
    views = [array.flatten().view(mx.bool_).view(array.dtype).reshape(array.shape) for array in arrays]
    return _with_arrays(output, _custom_transforms(views, _arrays([args, kwargs]), arrays))


def _custom_transforms(values: list[mx.array], inputs: list[mx.array], outputs: list[mx.array]) -> Any:
    """Return `values`, from an operation whose last inputs are those of a CustomTransforms."""
    return mx.depends(values, [mx.stop_gradient(array) for array in (*inputs, *outputs)])


def _arrays(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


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
