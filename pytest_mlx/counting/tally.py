"""Adding up a traced call by the cost rules, for each operation and for each source line."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from pytest_mlx.counting.advice import View, advise
from pytest_mlx.counting.costs import REUSING, RULES, RULES_VERSION, Cost, costs_of
from pytest_mlx.counting.lines import Lifetime
from pytest_mlx.counting.metal import MetalGraph
from pytest_mlx.counting.shapes import MismatchError, as_written, match
from pytest_mlx.counting.trace import Step, Trace
from pytest_mlx.counting.work import FIGURES, FLOAT_BITS, VIEWS, LineWork, OperationWork, Site, Work
from pytest_mlx.measure.graph import Graph, Node, UnreadableError

_OF_SHAPES = ("flops", "bytes")
Moment = tuple[float, float]  # an evaluation's index, and an operation's in that


@dataclass
class _Sum:
    """The work of one line, or of all the operations of one name."""

    figures: Counter[str] = field(default_factory=Counter)  # by their names in LineWork
    kinds: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)  # the bytes in each
    terms: Counter[str] = field(default_factory=Counter)
    backward: bool = False
    result_dtype: str = ""

    def ranked_dtypes(self) -> tuple[str, ...]:
        return tuple(dict(self.dtypes.most_common()))

    def work_of(self, site: Site) -> LineWork:
        return LineWork(
            site.function,
            site.source,
            dtypes=self.ranked_dtypes(),
            kinds=dict(self.kinds.most_common()),
            terms=dict(+self.terms),
            backward=self.backward,
            result_dtype=self.result_dtype,
            **self.figures,
        )


@dataclass
class _Buffer:
    line: _Sum
    size: int
    weight: int  # of the step that allocates it
    allocated: Moment
    freed: Moment


def tally(real: Trace, second: Trace | None = None) -> Work:
    """`second` is the call with nothing compiled, which has the shapes that `real` lacks."""
    totals, mistakes = _Totals(), []
    if real.stopped:
        totals.missing[real.stopped] = FIGURES
    if real.shapeless:
        totals.missing[real.shapeless] = _OF_SHAPES
    for index, weight in sorted(real.weights().items()):
        try:
            exported, costs = _costs(index, real, second)
            mistakes += weight * View(exported, costs, real.steps[index].held).found
        except UnreadableError as error:
            totals.missing[str(error)] = _OF_SHAPES
            costs = {}
        totals.add(index, real.steps[index], costs, weight)
    real.workload.evaluations = totals.evaluations(real)
    work = totals.work(real, second)
    return replace(work, advice=advise(work, mistakes))


def _costs(index: int, real: Trace, second: Trace | None) -> tuple[Graph, dict[Node, Cost]]:
    exported = real.steps[index].exported
    if second and isinstance(exported, str):
        if cause := second.stopped or second.shapeless:
            raise UnreadableError(cause)
        if len(second.evaluations) != len(real.evaluations) or index not in second.steps:
            raise MismatchError
        exported = second.steps[index].exported
    if isinstance(exported, str):
        raise UnreadableError(real.shapeless or exported)
    matches = match(real.steps[index].listed, exported)
    try:
        return exported, costs_of(matches, exported)
    except (LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"an operation's arguments have changed in MLX ({error!r:.80})") from None


class _Totals:
    def __init__(self) -> None:
        self.missing: dict[str, Collection[str]] = {}  # each cause, and the figures that it leaves unknown
        self._operations, self._lines = defaultdict[str, _Sum](_Sum), defaultdict[str, _Sum](_Sum)
        self._buffers: list[_Buffer] = []
        self._held: dict[Lifetime, _Buffer] = {}
        self._steps = defaultdict[int, Counter[str]](Counter)  # each one's bytes, and FLOPs by type
        self._peak_bytes = 0

    def _line(self, node: Node, twin: Node) -> _Sum:
        """The lines inside a compiled function ran only in the call that gave the shapes."""
        origin = twin.origin if node.origin.role and twin.origin else node.origin
        line = self._lines[origin.line]
        line.backward |= origin.role == "backward"
        return line

    def add(self, index: int, step: Step, costs: dict[Node, Cost], weight: int) -> None:
        """Follow the graph in order. A buffer lasts until its last reader, or while the function holds it."""
        owners: dict[str, _Buffer] = {}
        first_buffer, last_reads = len(self._buffers), {}
        for position, node in enumerate(step.listed.nodes):
            cost = costs.get(node) or Cost(node)
            line = self._add_operation(node, cost, weight, self._steps[index])
            last_reads.update(dict.fromkeys(cost.sources, (index, position + 0.5)))
            for read in filter(None, map(owners.get, node.inputs)):
                reused = read.size == cost.new_bytes and node.kind in REUSING
                read.freed = index, position + (-0.5 if reused else 0.5)
            buffer = owners.get(node.inputs[0]) if node.inputs else None
            if cost.new_bytes:
                buffer = _Buffer(line, cost.new_bytes, weight, (index, position), (index, position + 0.5))
                self._buffers.append(buffer)
            if buffer:
                owners.update(dict.fromkeys(node.outputs, buffer))
        for buffer in filter(None, map(owners.get, step.listed.roots)):
            buffer.freed = index, len(step.listed.nodes)
        for name, lifetime in step.held.items():
            if buffer := owners.get(name):
                buffer.freed = max(buffer.freed, (lifetime.last_evaluation, float("inf")))
                if replaced := self._held.get(lifetime):
                    replaced.freed, replaced.weight = (index, -1), 1
                self._held[lifetime] = buffer

        changes = _changes(self._buffers[first_buffer:])
        for source, moment in last_reads.items():
            if step.dropped[source.shape, source.dtype]:
                step.dropped[source.shape, source.dtype] -= 1
                changes[moment] -= source.nbytes
        self._peak_bytes = max(self._peak_bytes, step.risen_bytes + _peak(changes)[0])

    def _add_operation(self, node: Node, cost: Cost, weight: int, step: Counter[str]) -> _Sum:
        """Return its line. A fused region's FLOPs go to the line of each part."""
        parts, moved = cost.parts or [cost], weight * cost.moved_bytes
        operation, line = self._operations[node.kind], self._line(node, parts[-1].node)
        line.figures.update(operations=weight, bytes=moved)
        operation.figures["bytes"] += moved
        step["bytes"] += cost.moved_bytes
        line.terms["views"] += weight * (node.name in VIEWS)
        if moved or node.name not in VIEWS:
            line.kinds[node.kind] += weight
        if not moved:
            return line
        for part in parts:
            if part.node.kind not in RULES:
                self.missing[f"{as_written(part.node.kind)} has no cost rule"] = ["flops"]
            if part.dtype:
                step[part.dtype] += part.flops
                for total in (operation, self._line(node, part.node)):
                    total.figures["flops"] += weight * part.flops
                    total.terms[part.dtype] += weight * part.flops
                    total.dtypes[part.dtype] += moved
        return line

    def evaluations(self, real: Trace) -> list[LineWork]:
        """Return the work of each, in order."""
        nearest, found = real.nearest(), []
        for index, one in enumerate(real.evaluations):
            flops = self._steps[nearest.get(index, -1)].copy()
            moved = flops.pop("bytes", 0)
            found.append(one._replace(flops=flops.total(), bytes=moved, terms=Counter(one.terms) + flops))
        return found

    def work(self, real: Trace, second: Trace | None) -> Work:
        by_operation = {}
        for name, calls in sorted(real.kinds.items()):
            total = self._operations[name]
            by_operation[name] = OperationWork(
                calls, total.figures["flops"], total.figures["bytes"], total.ranked_dtypes()
            )
        largest_bytes = max((buffer.size for buffer in self._buffers), default=0)
        for key, waits in real.waits.items():
            self._lines[key].figures["waits"] += waits
        for key, terms in real.terms.items():
            if terms.total():
                self._lines[key].terms += terms
        self._add_memory(len(real.evaluations))
        # Only the second call has run the lines inside compiled functions.
        fullest = second if second and second.steps else real
        feeders = self._follow_results(fullest)
        stacks = defaultdict(list)
        for stack in fullest.lines.stacks | real.lines.stacks:
            stacks[stack[0].key].append(stack)
        by_line, callers = {}, {}
        for key, reached_by in stacks.items():
            if line := self._lines.get(key):
                # A lambda and the line around it are two sites with one key.
                site, *others = filter(None, itertools.chain(*itertools.zip_longest(*reached_by)))
                by_line[key] = line.work_of(site)
                callers[key] = tuple(dict.fromkeys(one.key for one in others if one.key != key))
        metal, paths = MetalGraph.active, {site.path for stack in real.lines.stacks for site in stack}
        sampled = sum(len(step.listed.nodes) for step in real.steps.values())
        return Work(
            operations=real.kinds.total(),
            flops=sum(one.flops for one in by_operation.values()),
            bytes=sum(one.bytes for one in by_operation.values()),
            waits=real.waits.total(),
            dtypes=frozenset(dtype for one in by_operation.values() for dtype in one.dtypes),
            by_operation=by_operation,
            rules=RULES_VERSION,
            complete=not self.missing,
            missing=tuple(sorted(self.missing)),
            unknown=frozenset().union(*self.missing.values()),
            sample=sampled / real.kinds.total() if sampled else 1.0,
            by_line=by_line,
            callers=callers,
            feeders=feeders,
            terms=dict(sum((Counter(one.terms) for one in real.workload.evaluations), Counter[str]())),
            weights=metal.weights if metal else None,
            no_metal=tuple(key for key in metal.refused if key.rpartition(":")[0] in paths) if metal else (),
            peak_bytes=self._peak_bytes,
            largest_bytes=largest_bytes,
        )

    def _follow_results(self, trace: Trace) -> dict[str, tuple[str, ...]]:
        """Note the widest type that each line hands to another. Return the lines that feed each."""
        feeds, order = dict(trace.lines.feeds), itertools.count()
        for step in trace.steps.values():
            listed, handed_on = step.listed, set(step.listed.roots)
            for node in listed.nodes:
                for name in node.inputs:
                    if (source := listed.producers.get(name)) and source.origin != node.origin:
                        handed_on.add(name)
                        feeds[source.origin.line, node.origin.line] = None
            for name in filter(handed_on.__contains__, step.dtypes):
                line, dtype = self._lines.get(listed.producers[name].origin.line), step.dtypes[name]
                if line and FLOAT_BITS.get(dtype, 0) > FLOAT_BITS.get(line.result_dtype, 0):
                    line.result_dtype, line.figures["result_order"] = dtype, next(order)
        feeders: dict[str, tuple[str, ...]] = {}
        for feeder, reader in feeds:
            if feeder != reader:
                feeders[reader] = (*feeders.get(reader, ()), feeder)
        return feeders

    def _add_memory(self, evaluations: int) -> None:
        for buffer in self._buffers:
            # What a sampled step keeps for long, those that it stands for keep too.
            if buffer.freed[0] - buffer.allocated[0] > 2 * buffer.weight:
                buffer.size *= buffer.weight
        _, peak = _peak(_changes(self._buffers))
        for buffer in self._buffers:
            buffer.line.figures["peak_bytes"] += buffer.size * (buffer.allocated <= peak < buffer.freed)
            buffer.line.figures["retained_bytes"] += buffer.size * (buffer.freed[0] >= evaluations)


def _changes(buffers: list[_Buffer]) -> Counter[Moment]:
    changes = Counter[Moment]()
    for buffer in buffers:
        changes[buffer.allocated] += buffer.size
        changes[buffer.freed] -= buffer.size
    return changes


def _peak(changes: Counter[Moment]) -> tuple[int, Moment]:
    """Return the most that is in use at once, and when."""
    moments = sorted(changes)
    in_use = itertools.accumulate(changes[moment] for moment in moments)
    return max(zip(in_use, moments, strict=True), key=lambda pair: pair[0], default=(0, (0, 0)))
