"""The shapes of the operations that will run.

MLX's export gives shapes, but merges equal operations and refuses fused ones. So the listing is matched with
an export of the same work, for which a second call may have to be made with nothing fused.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx

from pytest_mlx.counting.costs import FUSABLE
from pytest_mlx.counting.stand_ins import MARKED, NEEDED_FOR, RESULT, marked_inputs
from pytest_mlx.measure.graph import (
    COLLECTIVES,
    Graph,
    Node,
    Spec,
    UnreadableError,
    gathered,
    kind_of,
    on_deep_stack,
    settled,
)

_REFUSAL = re.compile(r"Unable to get state for primitive (\w+(?: AllReduce| ReduceScatter)?)")
_DROPPED_BY_EXPORT = frozenset({"Copy", "StopGradient"})
_AS_WRITTEN = {
    "CustomTransforms": "mx.checkpoint or mx.custom_function",
    "CustomKernel": "a custom kernel",
    "Load": "a lazy mx.load",
} | dict.fromkeys(COLLECTIVES, "mx.distributed")
# Compiling and exporting add and drop these freely. They cost nothing.
_TRANSPARENT = frozenset({"Broadcast", "BroadcastAxes", "Copy", "StopGradient"})
_CONSTANT_UNLESS_SHAPELESS = "NumberOfElements"
_STAND_INS = {"Contiguous": "Depends", "CustomTransforms": "Depends"}
_PASSING_ON = ("CustomTransforms", "Depends")
_MAX_STEPS_PER_REGION = 20_000


def as_written(kind: str) -> str:
    """Return an operation's name with what the user wrote to get it, where that differs."""
    return f"{_AS_WRITTEN[kind]} ({kind})" if kind in _AS_WRITTEN else kind


class RefusedError(UnreadableError):
    def __init__(self, kind: str) -> None:
        super().__init__(f"the function uses {as_written(kind)}, whose shapes MLX does not give")
        self.kind = kind


def export(
    listed: Graph, arrays: Sequence[mx.array], given: Sequence[mx.array] = (), kept: Sequence[mx.array] = ()
) -> Graph:
    """Return the operations that `arrays` need, with shapes. `listed` is their listing."""
    if refused := NEEDED_FOR.intersection(node.kind for node in listed.nodes):
        raise RefusedError(min(refused))
    given = [*given, *settled]
    root = gathered([*arrays, *given, *kept])
    records: list[dict[str, Any]] = []
    try:
        # MLX rewires the outputs of an export, so `arrays` are behind a root of ours. It never merges
        # outputs, which keeps two inputs apart that were made alike.
        on_deep_stack(lambda: mx.export_function(records.append, lambda: [root, *given]))
        nodes, specs = _parsed(records)
        names = iter(nodes.pop().inputs[1:])
        roots, inputs = [next(names) for _ in arrays], [next(names) for _ in given]
        exported = Graph(nodes, roots, specs, frozenset(inputs), frozenset(names)).with_kernels()
        _copy_names(listed, exported)
        exported.given = exported.given.union(inputs)
    except Exception as error:  # the API is experimental: a change to it must cost only the count
        if refusal := _REFUSAL.search(str(error)):
            raise RefusedError(kind_of(refusal[1])) from None
        raise UnreadableError(f"mx.export_function has changed ({error!r:.80})") from None
    return exported


def _parsed(records: list[dict[str, Any]]) -> tuple[list[Node], dict[str, Spec]]:
    nodes, specs = [], {}
    for record in records:
        if record["type"] == "primitive":
            for name, shape, dtype in record["inputs"] + record["outputs"]:
                specs[name] = tuple(shape), dtype
            inputs, outputs = ([one[0] for one in record[side]] for side in ("inputs", "outputs"))
            nodes.append(Node(record["name"], inputs, outputs, record["arguments"]))
    return nodes, specs


def _copy_names(listed: Graph, exported: Graph) -> None:
    """Give the exported operations their lines and their listed names ("Rsqrt", not "Sqrt")."""
    twins, to_run = dict(zip(listed.roots, exported.roots, strict=True)), []
    for node in reversed(listed.nodes):
        name = next(twins[one] for one in node.outputs if one in twins)
        if node.name in _DROPPED_BY_EXPORT:
            twins[node.inputs[0]] = name
        else:
            twin = exported.producers[name]
            twin.name, twin.origin = node.name, node.origin
            twins.update(zip(node.inputs, twin.inputs, strict=True))
            to_run += twin.outputs
    exported.given = exported.given.difference(to_run)  # the export merges them with equal ones that have run


class MismatchError(UnreadableError):
    def __init__(self) -> None:
        super().__init__("a second call, with nothing compiled, built another graph")


def match(listed: Graph, exported: Graph) -> dict[Node, Node]:
    """Return each listed operation in the export's terms, by a walk from the roots. Free ones have none."""
    return _Matcher(listed, exported).matches()


class _Walk(NamedTuple):
    """A partial depth-first walk through a compiled region."""

    todo: tuple[str | Node, ...]  # arrays to visit, and operations whose inputs come first
    label: str  # the part that is still to be explained
    seen: frozenset[str] = frozenset()
    fused: tuple[Node, ...] = ()
    reads: tuple[str, ...] = ()  # the twins of the region's inputs, in order


class _Matcher:
    def __init__(self, listed: Graph, exported: Graph) -> None:
        self._listed, self._exported = listed, exported
        self._twins: dict[str, str] = {}
        # The marks of kernels whose results are of use only to their VJPs.
        self._forward_passes: dict[Node, dict[int, str]] = {}

    def matches(self) -> dict[Node, Node]:
        roots = [one for one in self._listed.roots if self._listed_origin(one)]
        twins = [one for one in self._exported.roots if self._exported_origin(one)]
        if list(map(self._listed.specs.get, roots)) != list(map(self._exported.specs.get, twins)):
            raise MismatchError
        self._pair(roots, twins)
        found = {}
        for node in reversed(self._listed.nodes):
            if node.kind == "Compiled":
                found[node] = self._region(node)
            elif node.name not in (*_TRANSPARENT, _CONSTANT_UNLESS_SHAPELESS) and not _is_barrier(node):
                found[node] = self._marked(node) or self._single(node)
        return found

    def _listed_origin(self, name: str) -> str | None:
        """The computed array behind any broadcasts; None behind an input or a constant."""
        name = self._listed.origin(name, _TRANSPARENT)
        computed = self._listed.is_computed(name)
        if computed and _is_barrier(node := self._listed.producers[name]):
            return self._listed_origin(node.inputs[node.outputs.index(name)])
        return name if computed and self._listed.producers[name].name != _CONSTANT_UNLESS_SHAPELESS else None

    def _exported_origin(self, name: str) -> str | None:
        name = self._exported.origin(name, _TRANSPARENT)
        return name if self._exported.is_computed(name) else None

    def _pair(self, listed: list[str], exported: list[str]) -> None:
        if len(listed) != len(exported):
            raise MismatchError
        for name, twin in zip(listed, exported, strict=True):
            if origin := self._listed_origin(name):
                self._twins[origin] = twin

    def _single(self, node: Node) -> Node:
        name = next((self._twins[one] for one in node.outputs if one in self._twins), "")
        twin = self._exported.producers.get(self._exported.origin(name, _TRANSPARENT))
        if twin and twin.name in ("Depends", node.name) and node.name in _PASSING_ON:
            return self._passed_on(node, twin)
        if twin and twin.name == _STAND_INS.get(node.name):
            twin.name = node.name
        elif name and node.name == "Contiguous":
            # It was made inside a fused kernel, of an array that the kernel has just written.
            self._pair(node.inputs, [name])
            return replace(node, inputs=[name], outputs=[name])
        if twin is None or twin.name != node.name:
            raise MismatchError
        self._pair(node.inputs, twin.inputs)
        return twin

    def _passed_on(self, node: Node, twin: Node) -> Node:
        """The two ends of a checkpoint or custom function, or an mx.depends."""
        if node.name == "CustomTransforms":
            self._pair(node.inputs, twin.inputs[len(twin.outputs) :])
        else:  # a checkpoint's second call also waits for its gradients, which are met where they are used
            self._pair(node.inputs[: len(twin.inputs)], twin.inputs)
        return replace(twin, name=node.name)

    def _marked(self, node: Node) -> Node | None:
        """A fused kernel, or its VJP, if a stand-in took its place."""
        kernel = node.name.removesuffix("VJP")
        if kernel not in MARKED:
            return None
        twins = [self._twins[one] for one in node.outputs if one in self._twins]
        marked = self._forward_passes.get(node) or marked_inputs(self._exported, twins)
        if not marked:
            return None
        operands = [marked[position] for position in sorted(marked) if position != RESULT]
        # Inside a compiled function, only the stand-in has the kernel's line.
        origin = self._exported.producers[twins[0]].origin if twins else node.origin
        if node.name == kernel:
            self._pair(node.inputs, operands)
            return replace(node, inputs=operands, outputs=[marked.get(RESULT) or twins[0]], origin=origin)
        if RESULT not in marked or len(operands) < len(node.outputs):
            raise MismatchError
        # A VJP takes the kernel's operands first and the result's gradient last.
        self._pair([*node.inputs[: len(operands)], node.inputs[-1]], [*operands, marked[RESULT]])
        for forward in map(self._listed.producers.get, node.inputs[len(operands) : -1]):
            if forward and forward.name == kernel:
                self._forward_passes[forward] = marked
        inputs = [*operands, marked[RESULT]]
        return replace(node, inputs=inputs, outputs=operands[: len(node.outputs)], origin=origin)

    def _region(self, node: Node) -> Node:
        """A region's label lists its operations depth first, and its inputs come in the same order."""
        last = self._twins.get(node.outputs[-1])
        if last is None:
            raise MismatchError
        inputs = list(dict.fromkeys(self._listed.origin(one, _TRANSPARENT) for one in node.inputs))
        # Since MLX 0.33, a region may have several outputs of which none leads to another.
        starts = dict.fromkeys([(last,), tuple(filter(None, map(self._twins.get, node.outputs)))])
        # The export may have merged two arrays that the region keeps apart. Then one must be visited twice.
        walks = (
            self._search(_Walk(start, _label(node)), inputs, revisit)
            for revisit in (False, True)
            for start in starts
        )
        walk = next(filter(None, walks), None)
        if walk is None or not walk.fused:
            raise MismatchError
        self._pair(inputs, list(walk.reads))
        written = last if node.name.endswith("Broadcast") else walk.fused[-1].outputs[0]
        others = [self._exported_origin(self._twins.get(one, last)) or written for one in node.outputs[:-1]]
        return replace(node, inputs=list(walk.reads), outputs=[*others, written], fused=walk.fused)

    def _search(self, start: _Walk, inputs: list[str], revisit: bool) -> _Walk | None:
        walks = [start]
        for _ in range(_MAX_STEPS_PER_REGION):
            if not walks:
                break
            walk = walks.pop()
            if walk.todo:
                walks += self._steps(walk, inputs, revisit)
            elif not walk.label and len(walk.reads) == len(inputs):
                return walk
        return None

    def _steps(self, walk: _Walk, inputs: list[str], revisit: bool) -> Iterator[_Walk]:
        """The ways to go on, the likeliest last."""
        step, walk = walk.todo[0], walk._replace(todo=walk.todo[1:])
        if isinstance(step, Node):
            if walk.label.startswith(step.name):
                yield walk._replace(label=walk.label.removeprefix(step.name), fused=(*walk.fused, step))
            return
        name = self._exported.origin(step, _TRANSPARENT)
        if revisit or name not in walk.seen:
            onward = walk._replace(seen=walk.seen | {name})
            producer = self._exported.producers[name] if self._exported.is_computed(name) else None
            if producer and producer.name in FUSABLE and producer.name in walk.label:
                yield onward._replace(todo=(*producer.inputs, producer, *walk.todo))
            if len(walk.reads) < len(inputs) and self._could_be(inputs[len(walk.reads)], name):
                yield onward._replace(reads=(*walk.reads, step))
        if name in walk.seen:
            yield walk

    def _could_be(self, listed: str, exported: str) -> bool:
        origin = self._listed_origin(listed)
        if not self._exported.is_computed(exported):
            return origin is None
        if origin is None:
            return False
        node, name = self._listed.producers[origin], self._exported.producers[exported].name
        if origin in self._twins and node.name != "CustomTransforms":  # whose stand-in has two twins
            return self._exported_origin(self._twins[origin]) == exported
        if node.kind == "Compiled":
            return _label(node).endswith(name) if origin == node.outputs[-1] else name in node.name
        if node.name.removesuffix("VJP") in MARKED and marked_inputs(self._exported, [exported]):
            return True
        return name in (node.name, _STAND_INS.get(node.name))


def _label(node: Node) -> str:
    return node.name.removeprefix("Compiled").replace("BroadcastAxes", "").replace("Broadcast", "")


def _is_barrier(node: Node) -> bool:
    """MLX makes the gradients of a checkpoint wait for each other. Its stand-in does not."""
    return node.name == "Depends" and node.inputs == 2 * node.inputs[: len(node.outputs)]
