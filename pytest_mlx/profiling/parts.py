"""Dividing what is timed whole, a compiled function or a backward pass, among the lines behind it.

MLX builds a backward pass in C++, where no Python line runs. So a further call passes each forward result
through a tap: an identity with a gradient of its own, by which MLX hands us that result's gradient.
A backward operation belongs to the line whose gradient it reads. The taps change nothing else.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from pytest_mlx.counting.costs import costs_of
from pytest_mlx.counting.lines import LineTracer, Mark, Origin
from pytest_mlx.counting.shapes import MismatchError, match
from pytest_mlx.counting.stand_ins import exportable
from pytest_mlx.counting.trace import Trace
from pytest_mlx.counting.work import OperationWork
from pytest_mlx.measure.graph import Graph, UnreadableError
from pytest_mlx.measure.intercept import call_method, is_gradient, leaves, observing
from pytest_mlx.measure.state import evaluate
from pytest_mlx.measure.workload import Workload

Parts = dict[Origin, OperationWork]
_PASSING_ON = ("CustomTransforms", "StopGradient", "Copy")  # a tap is one of each of the first two
# The gradient of a product takes another form if an operand is a transpose, which a tap would hide.
_TRANSPOSING = ("transpose", "matrix_transpose", "permute_dims", "swapaxes", "moveaxis")
_TRANSPOSES = {vars(owner).get(name) for owner in (mx, mx.array) for name in _TRANSPOSING}
_TRANSPOSES |= {vars(mx.array)[name].fget for name in vars(mx.array).keys() & {"T", "mT"}}


def count_parts(workload: Workload, find_module: Callable[[], str], taps: bool = True) -> dict[Origin, Parts]:
    """Return the work of each origin that is timed, by the origins that it has with nothing compiled."""

    def traced(tracer: type[LineTracer], **options: Any) -> Trace:
        workload.prepare("profiling")
        trace = Trace(workload, **options)
        trace.lines = tracer(find_module)
        evaluate(trace.run().arrays)
        if cause := trace.stopped or trace.shapeless:
            raise UnreadableError(cause)
        return trace

    real = traced(LineTracer, shapes=False)
    with exportable(real.kinds):
        plain = traced(LineTracer, like=real)
        tapped = traced(_GradientTracer, like=real, shapes=False) if taps else plain
    if not real.steps.keys() == plain.steps.keys() == tapped.steps.keys():
        raise MismatchError
    found = defaultdict[Origin, Parts](dict)
    for index, weight in real.weights().items():
        step = plain.steps[index]
        if isinstance(step.exported, str):
            raise UnreadableError(step.exported)
        _copy_origins(tapped.steps[index].listed, step.listed, step.exported)
        for node, cost in costs_of(match(real.steps[index].listed, step.exported), step.exported).items():
            pieces = cost.parts or [cost]
            origin = pieces[-1].node.origin  # a fused region goes to its last line
            if not (node.origin.role or origin.role):  # the export merges equal operations of two lines
                origin = node.origin
            calls, flops, moved, dtypes = found[node.origin].get(origin, OperationWork(0, 0, 0))
            added = weight * sum(piece.flops for piece in pieces if piece.dtype)
            if cost.dtype and added > flops:
                dtypes = (cost.dtype,)
            moved += weight * cost.moved_bytes
            found[node.origin][origin] = OperationWork(calls + weight, flops + added, moved, dtypes)
    return found


def _copy_origins(tapped: Graph, plain: Graph, exported: Graph) -> None:
    sources, nodes = (
        [one for one in graph.nodes if one.name not in _PASSING_ON] for graph in (tapped, plain)
    )
    if [node.name for node in sources] != [node.name for node in nodes]:
        raise MismatchError
    twins = match(plain, exported)
    for source, node in zip(sources, nodes, strict=True):
        twins.get(node, node).origin = source.origin


def _tap(array: mx.array, on_gradient: Callable[[mx.array], mx.array]) -> mx.array:
    identity = mx.custom_function(lambda array: array)
    identity.vjp(lambda _, gradient, __: on_gradient(gradient))
    tapped: mx.array = call_method(mx.custom_function.__call__, identity, array)
    return tapped


def _address(array: mx.array) -> int | None:
    """Return that of MLX's own array, which nanobind keeps at an offset that follows the object's header."""
    offset = ctypes.c_int32.from_address(id(array) + object.__basicsize__).value
    return ctypes.c_void_p.from_address(id(array) + offset).value


class _GradientTracer(LineTracer):
    """Gives each backward operation the forward line whose gradient it is."""

    _gradients = 0  # that are being taken

    def _hook(self, call: Any, function: Any, args: Any, kwargs: Any) -> Any:
        self._gradients += is_gradient(function)
        try:
            result = super()._hook(call, function, args, kwargs)
        finally:
            self._gradients -= is_gradient(function)
        if not self._gradients or threading.get_ident() in observing or function in _TRANSPOSES:
            return result
        origin, given = self.here("gradient"), set(map(_address, leaves(args)))

        def on_gradient(gradient: mx.array) -> mx.array:
            gradient = _tap(gradient, lambda second: second)  # one array can be the gradient of several
            self._mark([gradient], "")
            self.marks[-1] = self.marks[-1]._replace(origin=origin)
            return gradient

        def tapped(leaf: object) -> object:
            # A call may return its argument. A second tap would change the order in which gradients add up.
            is_new = isinstance(leaf, mx.array) and _address(leaf) not in given
            return _tap(leaf, on_gradient) if is_new else leaf  # type: ignore[arg-type]

        return tree_map(tapped, result)

    def read(
        self, arrays: Sequence[mx.array], given: Sequence[mx.array] = ()
    ) -> tuple[Graph, list[tuple[str, Mark]]]:
        listed, marks = super().read(arrays, given)
        owners = {name: mark.origin for name, mark in marks if mark.origin.role == "gradient"}
        known = {node for node in listed.nodes if node.origin.role not in ("backward", "gradient")}
        for node in listed.nodes:
            if origin := next(filter(None, map(owners.get, [*node.outputs, *node.inputs])), None):
                # What reads no gradient, as the cosine in that of a sine, goes with the first to read it.
                for backward in listed.needed_by(node.outputs, known):
                    backward.origin = origin._replace(role="backward")
                owners.update(dict.fromkeys(node.outputs, origin))
        return listed, marks
