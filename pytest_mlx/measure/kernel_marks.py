"""Marks that make a chain of operations read as one kernel. They change no value, and move no data.

MLX's listing has only the names of operations, so a mark is told by its shape in the graph. A tag is one
Depends that repeats its first input. MLX cannot transform that, so inside a transformation each operand and
the result pass a bracket: an ExpandDims, some Transposes and a Squeeze. Gradients pass the same brackets.
"""

from typing import TYPE_CHECKING, Any

import mlx.core as mx

from pytest_mlx.measure.intercept import call_function, leaves

if TYPE_CHECKING:
    from pytest_mlx.measure.graph import Node

RESULT = 8  # operands are marked by their position, which is lower
_LEAST_REPEATS = 2
FILLER = 113  # for a result without values. No operand is filled with it, so MLX never merges the two
kinds: list[str] = []  # those that have been marked


def _number(kind: str) -> int:
    if kind not in kinds:
        kinds.append(kind)
    return kinds.index(kind)


def tagged(kind: str, result: Any, operands: list[mx.array]) -> Any:
    """Return `result`, an array or a list of them, as that of one kernel."""
    arrays = leaves(result)
    arrays = call_function(mx.depends, arrays, operands + arrays[:1] * (_LEAST_REPEATS + _number(kind)))
    return arrays[0] if isinstance(result, mx.array) else arrays


def bracketed(array: mx.array, position: int, kind: str = "") -> mx.array:
    array = call_function(mx.expand_dims, array, 0)
    for _ in range(_LEAST_REPEATS + position + (_number(kind) if kind else 0)):
        array = call_function(mx.transpose, array, list(range(array.ndim)))
    return call_function(mx.squeeze, array, 0)  # type: ignore[no-any-return]


def join_kernels(nodes: list["Node"]) -> None:
    """Turn the last operation of each marked chain into its kernel. Nothing then needs the others."""
    producers: dict[str, Node] = {}
    inside: dict[str, dict[int, str]] = {}  # for an array between brackets: what has entered, by position
    kernels: dict[object, Node] = {}
    for node in nodes:
        if node.name == "Depends":
            _read_tag(node)
        entered: dict[int, str] = {}
        for name in node.inputs if inside else ():
            entered |= inside.get(name, {})
        position, source = _read_bracket(node, producers) if node.name == "Squeeze" else (-1, "")
        producers[node.outputs[0]] = node
        last = max(entered, default=-1)
        if position >= 0 and entered and max(position, last) >= RESULT:
            # Forward, a result leaves. Backward, the result's gradient has entered and an operand's leaves.
            node.name = kinds[max(position, last) - RESULT]
            node.inputs = [entered[one] for one in sorted(entered)]
            if last >= RESULT and 0 in entered:
                node.name += "VJP"
            elif last >= RESULT and position:
                node.name = "Sum"  # the gradient of a bias
            kernel = kernels.setdefault((node.name, node.inputs[0], node.inputs[-1]), node)
            if kernel is not node:  # one more output
                kernel.inputs = max(kernel.inputs, node.inputs, key=len)
                kernel.outputs, node.outputs = kernel.outputs + node.outputs, []
        elif position >= 0:
            inside[node.outputs[0]] = {position: source}
        elif entered:
            inside.update(dict.fromkeys(node.outputs, entered))


def _read_tag(node: "Node") -> None:
    operands = node.inputs[len(node.outputs) :]
    while operands and operands[-1] == node.inputs[0]:
        operands.pop()
    number = len(node.inputs) - len(node.outputs) - len(operands) - _LEAST_REPEATS
    if 0 <= number < len(kinds):
        node.name, node.inputs = kinds[number], operands


def _read_bracket(end: "Node", producers: dict[str, "Node"]) -> tuple[int, str]:
    """Return the position of the bracket that ends here, and what went in. With none, it is negative."""
    node, position = producers.get(end.inputs[0]), -_LEAST_REPEATS
    while node and node.name == "Transpose":
        node, position = producers.get(node.inputs[0]), position + 1
    if node and node.name == "ExpandDims" and position < RESULT + len(kinds):
        return position, node.inputs[0]
    return -1, ""
