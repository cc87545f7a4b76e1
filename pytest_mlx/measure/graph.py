"""Listing MLX's pending operations, without evaluating or changing them. The listing has no shapes."""

import functools
import io
import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import mlx.core as mx

from pytest_mlx.measure import kernel_marks
from pytest_mlx.measure.intercept import call_function

T = TypeVar("T")
Spec = tuple[tuple[int, ...], mx.Dtype]  # an array's shape and type
COLLECTIVES = frozenset({"AllGather", "AllReduce", "Recv", "ReduceScatter", "Send"})
_LABEL = re.compile(r'\[label ="(.*)", shape=rect')
_INPUT = re.compile(r'\n"(\w+)" -> ')
_OUTPUT = re.compile(r' -> "(\w+)"')
# MLX lists a graph by recursion, and a chain of 80,000 operations overflows a usual stack.
_STACK_BYTES = 512 * 2**20
# In an estimate: arrays that count as evaluated, with all that they need, though MLX has not run them.
settled: list[mx.array] = []


class UnreadableError(Exception):
    """The graph, or its shapes, cannot be had. The message reads after "because"."""


@dataclass(eq=False, slots=True)
class Node:
    """An operation. Arrays are known by name."""

    name: str
    inputs: list[str]
    outputs: list[str]
    arguments: Sequence[Any] = ()
    origin: Any = None  # where in the source it was made
    fused: Sequence["Node"] = ()  # what a compiled region computes, once that is known

    @property
    def kind(self) -> str:
        return kind_of(self.name)


@functools.cache
def kind_of(name: str) -> str:
    """Return a name without its detail: "Scatter" of "Scatter Sum", and "Compiled" of any fused region."""
    if name.startswith("Compiled"):
        return "Compiled"
    first, _, rest = name.partition(" ")
    return rest if rest in COLLECTIVES else first  # "Sum AllReduce"


@dataclass
class Graph:
    nodes: list[Node]  # each after those that make its inputs
    roots: list[str]  # the arrays asked for
    specs: dict[str, Spec] = field(default_factory=dict)  # in a listing, at most the roots'
    given: frozenset[str] = frozenset()  # the call's inputs and all that they need, even if still pending
    kept: frozenset[str] = frozenset()  # what the caller still holds, so that MLX cannot overwrite it

    def __post_init__(self) -> None:
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        inputs, self.given = self.given, frozenset()
        self.given = inputs | self.outputs_for(inputs)

    def outputs_for(self, names: Iterable[str]) -> frozenset[str]:
        """Return all the arrays that are computed on the way to these."""
        return frozenset(name for node in self.needed_by(names, set()) for name in node.outputs)

    def with_kernels(self) -> "Graph":
        """Return it with each chain that is marked as a kernel in one operation."""
        if not kernel_marks.kinds:
            return self
        kernel_marks.join_kernels(self.nodes)
        needed, nodes = {*self.roots, *self.given}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                nodes.append(node)
        return replace(self, nodes=nodes[::-1])

    def origin(self, name: str, through: frozenset[str]) -> str:
        """The array that `name` comes from by way of these operations alone."""
        while (node := self.producers.get(name)) and node.name in through and name not in self.given:
            name = node.inputs[0]
        return name

    def is_computed(self, name: str) -> bool:
        return name in self.producers and name not in self.given

    def needed_by(self, names: Iterable[str], known: set[Node]) -> list[Node]:
        """Return the operations that these arrays need, short of the known ones, and add them to those."""
        todo, found = list(names), []
        while todo:
            name = todo.pop()
            if self.is_computed(name) and (node := self.producers[name]) not in known:
                known.add(node)
                found.append(node)
                todo += node.inputs
        return found


class Listing:
    """The operations that `arrays` need, back to `given`, from MLX's DOT file."""

    def __init__(self, arrays: Sequence[mx.array], given: Sequence[mx.array] = ()) -> None:
        given = [*given, *settled]
        root, text = gathered([*arrays, *given]), io.StringIO()
        try:
            on_deep_stack(lambda: mx.export_to_dot(text, root))
            # A compiled function's calls share their operations' ids, so only the order of the lines tells.
            parts = _LABEL.split(text.getvalue())
            names = _INPUT.findall(parts[-1])[1:]
            if parts[-2] != "Depends" or len(names) != len(arrays) + len(given):
                raise ValueError("the last operation is not the root")
        except Exception as error:  # the API is experimental: a change to it must cost only the count
            raise UnreadableError(f"mx.export_to_dot has changed ({error!r:.80})") from None
        self._labels, self._edges = parts[1:-2:2], parts[2:-2:2]
        self.size = len(self._labels)  # with all that kinds() leaves out
        self.roots, self._given = names[: len(arrays)], frozenset(names[len(arrays) :])

    def kinds(self) -> Counter[str]:
        """Return how many operations there are of each kind. This is far quicker than graph()."""
        if self._given:
            return Counter(node.kind for node in self.graph().needed_by(self.roots, set()))
        if kernel_marks.kinds:
            return Counter(node.kind for node in self.graph().nodes)
        return Counter(map(kind_of, self._labels))

    def pending(self) -> list[bool]:
        """Return whether each of the arrays has still to be computed."""
        if self._given:
            return list(map(self.graph().is_computed, self.roots))
        computed = set(_OUTPUT.findall("".join(self._edges)))
        return [name in computed for name in self.roots]

    def graph(self, kernels: bool = True) -> Graph:
        """Return all the operations, even those that only `given` needs."""
        nodes = list(
            map(Node, self._labels, map(_INPUT.findall, self._edges), map(_OUTPUT.findall, self._edges))
        )
        graph = Graph(nodes, self.roots, given=self._given)
        return graph.with_kernels() if kernels else graph


def pending_operations(arrays: list[mx.array]) -> int:
    """Return how many operations these arrays still need; one each if MLX's graph cannot be read."""
    try:
        return Listing(arrays).kinds().total()
    except UnreadableError:
        return len(arrays)


def pending_arrays(arrays: list[mx.array]) -> list[mx.array]:
    """Return those that are not computed yet; all of them if MLX's graph cannot be read."""
    try:
        return list(itertools.compress(arrays, Listing(arrays).pending()))
    except UnreadableError:
        return arrays


def computed_arrays(arrays: list[mx.array]) -> list[mx.array]:
    pending = set(map(id, pending_arrays(arrays)))
    return [one for one in arrays if id(one) not in pending]


@functools.cache
def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def gathered(arrays: Iterable[mx.array]) -> mx.array:
    """An array whose operation has these as its further inputs, which puts them in order in both listings."""
    root: mx.array = call_function(mx.depends, mx.array(0), list(arrays))
    return root


def on_deep_stack(read: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            reading = pool.submit(read)
        finally:
            threading.stack_size(usual)
        return reading.result()
