"""Reading MLX's pending graph, without evaluating or changing it.

MLX has two listings. The DOT file has every operation, but no shapes. The export has shapes, but merges equal
operations and refuses some, compiled regions among them.
"""

import io
import math
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

T = TypeVar("T")
_DOT_LINE = re.compile(
    r'^(?:\{ \d+ \[label ="(.*)", shape=rect.*|"(\w+)" -> \d+|\d+ -> "(\w+)")$', re.MULTILINE
)
_REFUSAL = re.compile(r"Unable to get state for primitive (\w+(?: AllReduce| ReduceScatter)?)")
COLLECTIVES = frozenset({"AllGather", "AllReduce", "Recv", "ReduceScatter", "Send"})
_DROPPED_BY_EXPORT = frozenset({"Copy", "StopGradient"})
# MLX lists a graph by recursion, and a chain of 80,000 operations overflows a usual stack.
_STACK_BYTES = 512 * 2**20


class UnreadableError(Exception):
    """The graph, or its shapes, cannot be had. The message names what is missing."""


class RefusedError(UnreadableError):
    def __init__(self, operation: str) -> None:
        super().__init__(f"the shapes of a graph with {operation}, which MLX cannot export")


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: mx.Dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Node:
    """An operation. Arrays are known by name."""

    name: str
    inputs: list[str]
    outputs: list[str]
    arguments: Sequence[Any] = ()

    @property
    def kind(self) -> str:
        """The name without its detail: "Scatter" of "Scatter Sum", and "Compiled" of any fused region."""
        if self.name.startswith("Compiled"):
            return "Compiled"
        first, _, rest = self.name.partition(" ")
        return rest if rest in COLLECTIVES else first  # "Sum AllReduce"


@dataclass
class Graph:
    nodes: list[Node]  # each after those that make its inputs
    roots: list[str]  # the arrays asked for
    specs: dict[str, Spec] = field(default_factory=dict)  # in a listing, only the roots'
    given: frozenset[str] = frozenset()  # the call's inputs, even if they are still pending
    kept: frozenset[str] = frozenset()  # what the caller still holds, so that MLX cannot overwrite it

    def __post_init__(self) -> None:
        self.producers = {name: node for node in self.nodes for name in node.outputs}

    def origin(self, name: str, through: frozenset[str]) -> str:
        """The array that `name` comes from by way of these operations alone."""
        while (node := self.producers.get(name)) and node.name in through and name not in self.given:
            name = node.inputs[0]
        return name

    def is_computed(self, name: str) -> bool:
        return name in self.producers and name not in self.given


def names_of(arrays: Sequence[mx.array]) -> list[tuple[str, bool]]:
    """For each array: a name that it shares with its aliases, and whether it is pending."""
    graph = _listed(_gathered(arrays))
    return [(name, name in graph.producers) for name in graph.roots]


def list_operations(arrays: Sequence[mx.array], given: Sequence[mx.array] = ()) -> Graph:
    """Every operation that `arrays` need, back to `given`."""
    whole = _listed(_gathered([*arrays, *given]))
    roots, inputs = whole.roots[: len(arrays)], set(whole.roots[len(arrays) :])
    needed, nodes = set(roots) - inputs, []
    for node in reversed(whole.nodes):
        if not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(name for name in node.inputs if name not in inputs)
    specs = {name: Spec(tuple(one.shape), one.dtype) for name, one in zip(roots, arrays, strict=True)}
    return Graph(nodes[::-1], roots, specs, frozenset(inputs))


def export(
    arrays: Sequence[mx.array], given: Sequence[mx.array] = (), kept: Sequence[mx.array] = ()
) -> Graph:
    """The operations that `arrays` need, with shapes. Equal ones are merged."""
    root = _gathered([*arrays, *given, *kept])
    listed = _listed(root)
    records: list[dict[str, Any]] = []
    try:
        # MLX rewires the outputs of an export, so `arrays` are behind a root of ours. It never merges
        # outputs, which keeps two inputs apart that were made alike.
        _on_deep_stack(lambda: mx.export_function(records.append, lambda: [root, *given]))
        nodes, specs = _parsed(records)
        names = _copy_names(
            listed, nodes, root_name=next(r for r in records if "outputs" in r)["outputs"][0][0]
        )
    except Exception as error:  # the API is experimental: any change to it must cost only the count
        if refusal := _REFUSAL.search(str(error)):
            raise RefusedError(Node(refusal[1], [], []).kind) from None
        raise UnreadableError(f"all shapes, as mx.export_function has changed ({error!r:.80})") from None
    first_kept = len(arrays) + len(given)
    return Graph(
        nodes,
        names[: len(arrays)],
        specs,
        frozenset(names[len(arrays) : first_kept]),
        frozenset(names[first_kept:]),
    )


def _gathered(arrays: Iterable[mx.array]) -> mx.array:
    """An array whose operation has these as its further inputs, which puts them in order in both listings."""
    root: mx.array = mx.depends(mx.array(0), list(arrays))
    return root


def _listed(root: mx.array) -> Graph:
    text = io.StringIO()
    nodes: list[Node] = []
    try:
        _on_deep_stack(lambda: mx.export_to_dot(text, root))
        # A compiled function's calls share their operations' ids, so only the order of the lines tells.
        for label, source, target in _DOT_LINE.findall(text.getvalue()):
            if label:
                nodes.append(Node(label, [], []))
            elif source:
                nodes[-1].inputs.append(source)
            else:
                nodes[-1].outputs.append(target)
        last = nodes.pop()
        if last.name != "Depends" or not last.inputs or not last.outputs:
            raise ValueError("the last operation is not the root")
    except Exception as error:
        raise UnreadableError(f"all operations, as mx.export_to_dot has changed ({error!r:.80})") from None
    return Graph(nodes, last.inputs[1:])


def _parsed(records: list[dict[str, Any]]) -> tuple[list[Node], dict[str, Spec]]:
    nodes, specs = [], {}
    for record in records:
        if record["type"] == "primitive":
            for name, shape, dtype in (*record["inputs"], *record["outputs"]):
                specs[name] = Spec(tuple(shape), dtype)
            inputs, outputs = ([one[0] for one in record[side]] for side in ("inputs", "outputs"))
            nodes.append(Node(record["name"], inputs, outputs, record["arguments"]))
    return nodes, specs


def _copy_names(listed: Graph, exported: list[Node], root_name: str) -> list[str]:
    """Give the exported operations their listed names ("Rsqrt", not "Sqrt"). Returns the exported roots."""
    producers = {name: node for node in exported for name in node.outputs}
    exported.remove(producers[root_name])
    roots = producers[root_name].inputs[1:]
    twins = dict(zip(listed.roots, roots, strict=True))
    for node in reversed(listed.nodes):
        name = next(twins[one] for one in node.outputs if one in twins)
        if node.name in _DROPPED_BY_EXPORT:
            twins[node.inputs[0]] = name
        else:
            producers[name].name = node.name
            twins.update(zip(node.inputs, producers[name].inputs, strict=True))
    return roots


def _on_deep_stack(read: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            reading = pool.submit(read)
        finally:
            threading.stack_size(usual)
        return reading.result()
