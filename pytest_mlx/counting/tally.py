"""Adding up a traced call by the cost rules."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import mlx.core as mx

from pytest_mlx.counting.costs import RULES, RULES_VERSION, Call, Rule
from pytest_mlx.counting.graph import Graph, Node, UnreadableError
from pytest_mlx.counting.layout import Operand, operands
from pytest_mlx.counting.matching import MismatchError, match
from pytest_mlx.counting.trace import Trace
from pytest_mlx.counting.work import OperationWork, Work


def tally(real: Trace, exportable: Trace | None = None, missing: Iterable[str] = ()) -> Work:
    """`exportable` supplies the shapes that `real` lacks."""
    totals = _Totals([*missing, *filter(None, [real.stopped])])
    for position, part in enumerate(real.parts):
        totals.calls.update(node.kind for node in part.listed.nodes)
        exported = part.exported
        if exportable and not isinstance(exported, Graph):
            if exportable.stopped:
                exported = UnreadableError(exportable.stopped)
            elif len(exportable.parts) != len(real.parts):
                exported = MismatchError()
            else:
                exported = exportable.parts[position].exported
        try:
            if not isinstance(exported, Graph):
                raise exported
            totals.add(part.listed, exported)
        except UnreadableError as error:
            totals.missing.append(str(error))
    return totals.work(real.waits)


class _Totals:
    def __init__(self, missing: list[str]) -> None:
        self.missing = missing
        self.calls, self.flops, self.bytes = Counter[str](), Counter[str](), Counter[str]()
        self.dtypes = defaultdict[str, Counter[str]](Counter)  # the bytes in each

    def add(self, listed: Graph, exported: Graph) -> None:
        matches = match(listed, exported)
        try:
            layout = operands(exported)
            kept = {layout[name].base for name in exported.kept | set(exported.roots) if name in layout}
            for node, fused in matches:
                self._add(node, fused, layout, kept)
        except (LookupError, TypeError, ValueError) as error:
            raise UnreadableError(
                f"some costs, as an operation's arguments have changed ({error!r:.80})"
            ) from None

    def _add(self, node: Node, fused: tuple[Node, ...], layout: dict[str, Operand], kept: set[str]) -> None:
        def call_of(one: Node) -> Call:
            inputs, outputs = ([layout[name] for name in names] for names in (one.inputs, one.outputs))
            return Call(inputs, outputs, one.arguments, bool(inputs) and inputs[0].base in kept)

        moved = RULES.get(node.kind, Rule()).bytes(call_of(node))
        self.bytes[node.kind] += moved
        for one in fused or [node]:
            if one.kind not in RULES:
                self.missing.append(f"the FLOPs of {one.kind}, which has no cost rule")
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
            missing=tuple(sorted(set(self.missing))),
        )
