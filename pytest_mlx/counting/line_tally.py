"""Adding up a traced call by source line."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_mlx.counting.costs import FUSABLE
from pytest_mlx.counting.lines import Evaluation, Origin
from pytest_mlx.counting.work import FLOAT_BITS, VIEWS, LineWork, Site
from pytest_mlx.measure.graph import Node

Moment = tuple[float, float]  # an evaluation's index, and an operation's in that


class Cost(NamedTuple):
    """Of one listed operation. The origins are from the call that gave the shapes."""

    origin: Origin[Site] | None
    moved_bytes: int
    new_bytes: int  # of the buffers that it allocates: 0 for a view, or an update in place
    computed: list[tuple[Origin[Site] | None, int, str]]  # each part's origin, FLOPs and floating type


_FREE = Cost(None, 0, 0, [])


@dataclass
class _Line:
    site: Site
    figures: Counter[str] = field(default_factory=Counter)  # by their names in LineWork
    kinds: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)  # the bytes in each
    backward: bool = False
    result_dtype: str = ""


class _Lines(dict[Site, _Line]):
    def __init__(self) -> None:
        self.by_key: dict[str, _Line] = {}  # a lambda and the line around it are two sites

    def __missing__(self, site: Site) -> _Line:
        return self.setdefault(site, self.by_key.setdefault(site.key, _Line(site)))


@dataclass
class _Buffer:
    line: _Line
    size: int
    allocated: Moment
    freed: Moment


def tally_lines(
    evaluations: Sequence[Evaluation[Site]],
    costs: Mapping[Node, Cost],
    uncompiled: Sequence[Evaluation[Site]],
) -> dict[str, LineWork]:
    """`costs` has the operations whose shapes are known. `uncompiled` is the second call, if any."""
    lines, buffers = _Lines(), list[_Buffer]()
    for index, evaluation in enumerate(evaluations):
        if evaluation.waited:
            lines[evaluation.place].figures["waits"] += 1
        nodes = [node for node in evaluation.listed.nodes if node.origin]
        placed = {node: _add(lines, node, costs.get(node, _FREE)) for node in nodes}
        buffers += _allocations(evaluation, index, costs, placed) if costs else ()
    _add_memory(buffers, len(evaluations))
    results = (result for evaluation in uncompiled or evaluations for result in _results(evaluation))
    for order, (site, dtype) in enumerate(results):
        if (line := lines.get(site)) and FLOAT_BITS.get(dtype, 0) > FLOAT_BITS.get(line.result_dtype, 0):
            line.result_dtype, line.figures["result_order"] = dtype, order
    return {
        key: LineWork(
            line.site.function,
            line.site.source,
            dtypes=tuple(dtype for dtype, _ in line.dtypes.most_common()),
            kinds=dict(line.kinds.most_common()),
            backward=line.backward,
            result_dtype=line.result_dtype,
            **line.figures,
        )
        for key, line in lines.by_key.items()
    }


def _add(lines: _Lines, node: Node, cost: Cost) -> _Line:
    """Add an operation to its line, and return that. A fused region's FLOPs go to each part's line."""

    def inside(origin: Origin[Site] | None) -> Origin[Site]:
        # The lines inside a compiled function ran only in the call that gave the shapes.
        return origin if origin and node.origin.role else node.origin

    place, role = inside(cost.origin)
    line = lines[place]
    line.backward |= role == "backward"
    line.figures["operations"] += 1
    line.figures["bytes"] += cost.moved_bytes
    if cost.moved_bytes or node.name not in VIEWS:
        line.kinds[node.kind] += 1
    for origin, flops, dtype in cost.computed:
        part = lines[inside(origin).place]
        part.figures["flops"] += flops
        part.dtypes[dtype] += cost.moved_bytes
    return line


def _results(evaluation: Evaluation[Site]) -> Iterator[tuple[Site, str]]:
    """Yield the type of each array that a line hands to another, in the program's order."""
    listed = evaluation.listed
    handed_on = set(listed.roots)
    for node in listed.nodes:
        for name in node.inputs:
            if (source := listed.producers.get(name)) and source.origin != node.origin:
                handed_on.add(name)
    for name in filter(handed_on.__contains__, evaluation.dtypes):
        yield listed.producers[name].origin.place, str(evaluation.dtypes[name]).rpartition(".")[2]


def _allocations(
    evaluation: Evaluation[Site], index: int, costs: Mapping[Node, Cost], placed: dict[Node, _Line]
) -> Iterator[_Buffer]:
    """Follow the graph in order. A buffer lasts until its last reader, or while the function holds it."""
    owners: dict[str, _Buffer] = {}
    for position, node in enumerate(placed):
        size = costs.get(node, _FREE).new_bytes
        for read in filter(None, map(owners.get, node.inputs)):
            # An elementwise operation writes over an input that nothing else needs.
            reused = read.size == size and (node.name in FUSABLE or node.kind == "Compiled")
            read.freed = index, position + (-0.5 if reused else 0.5)
        buffer = owners.get(node.inputs[0]) if node.inputs else None
        if size:
            yield (buffer := _Buffer(placed[node], size, (index, position), (index, position + 0.5)))
        if buffer:
            owners.update(dict.fromkeys(node.outputs, buffer))
    lasting = dict.fromkeys(evaluation.listed.roots, float(index))
    lasting |= {name: lifetime.last_evaluation for name, lifetime in evaluation.held.items()}
    for name, last in lasting.items():
        if buffer := owners.get(name):
            buffer.freed = max(buffer.freed, (last, float("inf")))


def _add_memory(buffers: list[_Buffer], evaluations: int) -> None:
    changes = defaultdict[Moment, int](int)
    for buffer in buffers:
        changes[buffer.allocated] += buffer.size
        changes[buffer.freed] -= buffer.size
    moments = sorted(changes)
    in_use = list(itertools.accumulate(changes[moment] for moment in moments))
    peak = moments[in_use.index(max(in_use))] if moments else (0, 0)
    for buffer in buffers:
        buffer.line.figures["peak_bytes"] += buffer.size * (buffer.allocated <= peak < buffer.freed)
        buffer.line.figures["retained_bytes"] += buffer.size * (buffer.freed[0] >= evaluations)
