"""Adding up a traced call by the cost rules."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import mlx.core as mx

from pytest_mlx.counting.costs import RULES, RULES_VERSION, UPDATES, Call, Rule
from pytest_mlx.counting.layout import Operand, operands
from pytest_mlx.counting.line_tally import Cost, tally_lines
from pytest_mlx.counting.matching import Match, MismatchError, match
from pytest_mlx.counting.shapes import as_written
from pytest_mlx.counting.trace import Trace
from pytest_mlx.counting.work import FIGURES, OperationWork, Work
from pytest_mlx.measure.graph import Graph, Node, UnreadableError

_OF_SHAPES = ("flops", "bytes")


def tally(real: Trace, exportable: Trace | None = None, unseen: Iterable[str] = ()) -> Work:
    """`exportable` supplies the shapes that `real` lacks. `unseen` are reasons why it lacks operations."""
    totals = _Totals(real.kinds)
    for cause in filter(None, [*unseen, real.stopped]):
        totals.missing[cause] = FIGURES
    if real.shapeless:
        totals.missing[real.shapeless] = _OF_SHAPES
    for position, part in enumerate(real.parts):
        exported = part.exported
        if exportable and not isinstance(exported, Graph):
            if exportable.stopped or exportable.shapeless:
                exported = UnreadableError(exportable.stopped or exportable.shapeless)
            elif len(exportable.parts) != len(real.parts):
                exported = MismatchError()
            else:
                exported = exportable.parts[position].exported
        try:
            if isinstance(exported, UnreadableError):
                raise exported
            if exported:
                totals.add(part.listed, exported)
        except UnreadableError as error:
            totals.missing[str(error)] = _OF_SHAPES
    by_line = tally_lines(real.lines, totals.costs, exportable.lines if exportable else [])
    return replace(totals.work(real.waits), by_line=by_line)


class _Totals:
    def __init__(self, calls: Counter[str]) -> None:
        self.missing: dict[str, Collection[str]] = {}  # each cause, and the figures that it leaves unknown
        self.calls, self.flops, self.bytes = calls, Counter[str](), Counter[str]()
        self.dtypes = defaultdict[str, Counter[str]](Counter)  # the bytes in each
        self.costs: dict[Node, Cost] = {}  # by listed operation

    def add(self, listed: Graph, exported: Graph) -> None:
        matches = match(listed, exported)
        try:
            layout = operands(exported)
            kept = {layout[name].base for name in exported.kept | set(exported.roots) if name in layout}
            for node, found in matches.items():
                self.costs[node] = self._add(found, layout, kept)
        except (LookupError, TypeError, ValueError) as error:
            raise UnreadableError(f"an operation's arguments have changed in MLX ({error!r:.80})") from None

    def _add(self, found: Match, layout: dict[str, Operand], kept: set[str]) -> Cost:
        def call_of(one: Node) -> Call:
            inputs, outputs = ([layout[name] for name in names] for names in (one.inputs, one.outputs))
            return Call(inputs, outputs, one.arguments, bool(inputs) and inputs[0].base in kept)

        node, fused = found
        whole = call_of(node)
        moved = RULES.get(node.kind, Rule()).bytes(whole)
        in_place = not moved or (node.kind in UPDATES and not whole.input_is_kept)
        cost = Cost(node.origin, moved, 0 if in_place else whole.written, [])
        self.bytes[node.kind] += moved
        for one in fused or [node]:
            if one.kind not in RULES:
                self.missing[f"{as_written(one.kind)} has no cost rule"] = ["flops"]
            call = call_of(one)
            flops = RULES.get(one.kind, Rule()).flops(call)
            # A comparison computes in its inputs' type; arithmetic on integers has no FLOPs.
            typed = [*call.outputs, *call.inputs] if flops else call.outputs
            dtype = next((each.dtype for each in typed if mx.issubdtype(each.dtype, mx.inexact)), None)
            if dtype is not None and moved:
                name = str(dtype).rpartition(".")[2]
                self.flops[node.kind] += flops
                self.dtypes[node.kind][name] += moved
                cost.computed.append((one.origin, flops, name))
        return cost._replace(origin=fused[-1].origin) if fused else cost

    def work(self, waits: int) -> Work:
        by_operation = {
            name: OperationWork(
                calls,
                self.flops[name],
                self.bytes[name],
                tuple(dtype for dtype, _ in self.dtypes[name].most_common()),
            )
            for name, calls in sorted(self.calls.items())
        }
        return Work(
            operations=self.calls.total(),
            flops=self.flops.total(),
            bytes=self.bytes.total(),
            waits=waits,
            dtypes=frozenset(dtype for one in self.dtypes.values() for dtype in one),
            by_operation=by_operation,
            rules=RULES_VERSION,
            complete=not self.missing,
            missing=tuple(sorted(self.missing)),
            unknown=frozenset().union(*self.missing.values()),
        )
