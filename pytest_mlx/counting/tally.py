"""Adding up a traced call by the cost rules."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import mlx.core as mx

from pytest_mlx.counting.costs import RULES, RULES_VERSION, Call, Rule
from pytest_mlx.counting.layout import Operand, operands
from pytest_mlx.counting.matching import MismatchError, match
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
    return totals.work(real.waits)


class _Totals:
    def __init__(self, calls: Counter[str]) -> None:
        self.missing: dict[str, Collection[str]] = {}  # each cause, and the figures that it leaves unknown
        self.calls, self.flops, self.bytes = calls, Counter[str](), Counter[str]()
        self.dtypes = defaultdict[str, Counter[str]](Counter)  # the bytes in each

    def add(self, listed: Graph, exported: Graph) -> None:
        matches = match(listed, exported)
        try:
            layout = operands(exported)
            kept = {layout[name].base for name in exported.kept | set(exported.roots) if name in layout}
            for node, fused in matches:
                self._add(node, fused, layout, kept)
        except (LookupError, TypeError, ValueError) as error:
            raise UnreadableError(f"an operation's arguments have changed in MLX ({error!r:.80})") from None

    def _add(self, node: Node, fused: tuple[Node, ...], layout: dict[str, Operand], kept: set[str]) -> None:
        def call_of(one: Node) -> Call:
            inputs, outputs = ([layout[name] for name in names] for names in (one.inputs, one.outputs))
            return Call(inputs, outputs, one.arguments, bool(inputs) and inputs[0].base in kept)

        moved = RULES.get(node.kind, Rule()).bytes(call_of(node))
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
                self.flops[node.kind] += flops
                self.dtypes[node.kind][str(dtype).rpartition(".")[2]] += moved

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
