"""Known mistakes, found in the graphs of a count, each with what mending it would save."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import mlx.core as mx

from pytest_mlx.counting.costs import Cost
from pytest_mlx.counting.metal import MetalGraph, why_unfused
from pytest_mlx.counting.work import METAL, VIEWS, Advice, LineWork, Site, Work
from pytest_mlx.measure.graph import Graph, Node

_MESSAGES = {
    "promotion": "float32 begins here and spreads, so later layers convert their weights at each call. "
    "Cast it to the weights' type where it meets the activations.",
    "conversion": "Weights are converted or dequantized at each call. "
    "Convert them once, as they load, or use mx.quantized_matmul.",
    "attention": "This attention writes out its scores. Use mx.fast.scaled_dot_product_attention.",
    "unfused": "Metal does not fuse this attention: {}. Pad or split its operands to a shape that it fuses.",
    "norm": "This norm takes several kernels. Use mx.fast.rms_norm or mx.fast.layer_norm.",
    "copy": "A whole array is copied to add a part. "
    "Allocate it ahead, assign to a slice, and keep no other reference to it.",
    "gather": "An expert is read again for each row. Sort the rows by expert, and pass sorted_indices=True.",
    "wait": "Python waits here {} times while nothing else is queued. "
    "Read the value once, keep it in an array, or first queue the next step with mx.async_eval.",
    "unread": "No output reads this state, so unless it is evaluated its graph grows with each call. "
    "Drop it, or work it out only when it is asked for.",
    "trace": "A compiled function is traced again at each call. "
    "Compile it once, and pass what changes as arrays of one shape.",
}
_PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM", "Convolution"}
_SCALING = {"AsType", "Add", "Multiply", "Divide", "Select"}
_LONGEST_CHAIN = 8
Mistake = tuple[str, str, object, LineWork]  # a kind, a line, a detail for the message, and the waste


class View:
    """One evaluation with nothing compiled. The operations of one call into MLX share an origin."""

    def __init__(self, graph: Graph, costs: dict[Node, Cost], held: Collection[str]) -> None:
        self.graph, self.found = graph, list[Mistake]()
        # A fused region's bytes go to its last part.
        self.moved = Counter({[cost, *cost.parts][-1].node: cost.moved_bytes for cost in costs.values()})
        self.kept = {cost.node for node, cost in costs.items() if cost.new_bytes and node.outputs[0] in held}
        self.begins: dict[Node, Node] = {}  # for each result in float32, where that type begins
        self.wide_bytes = Counter[Node]()  # by where it begins
        nodes = [node for node in graph.nodes if node.origin]
        forward = [node for node in nodes if node.origin.role != "backward"]
        self.trains = forward != nodes
        self.reads = Counter([*graph.roots, *(name for node in forward for name in node.inputs)])
        for node in forward:
            for rule in _RULES:
                rule(self, node)

    def makers(self, names: list[str]) -> list[Node]:
        """Return what computes these arrays, behind any views. A weight or a cache has no maker."""
        origins = (self.graph.origin(name, VIEWS) for name in names)
        return [self.graph.producers[name] for name in origins if self.graph.is_computed(name)]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.graph.specs[name][0]

    def chain(self, node: Node, names: list[str]) -> list[Node]:
        """Return a node, the scalings that lead to the largest of these operands, and what comes before."""
        found = [node]
        while len(found) < _LONGEST_CHAIN and (makers := self.makers(names)):
            node = max(makers, key=lambda one: math.prod(self.shape(one.outputs[0])))
            found.append(node)
            names = node.inputs if node.name in _SCALING else []
        return found

    def add(self, kind: str, at: Node, needless: list[Node], more: int = 0, detail: object = "") -> None:
        """Note that these operations, and `more` bytes, could go. Each operation counts once."""
        moved = [self.moved.pop(node) for node in needless if self.moved[node]]
        self.found.append((kind, at.origin.line, detail, LineWork("", "", len(moved), 0, sum(moved) + more)))


def _types(view: View, node: Node) -> None:
    """Find weights that are converted for a product: by MLX, to match a wider operand, or else by hand."""
    if view.graph.specs[node.outputs[0]][1] == mx.float32:
        wide = sorted(filter(view.begins.get, view.makers(node.inputs)), key=lambda one: one.name == "AsType")
        first = view.begins[node] = view.begins[wide[0]] if wide else node
        view.wide_bytes[first] += view.moved[node]
    for maker in view.makers(node.inputs[1:]) if node.name in _PRODUCTS else ():
        if maker.name in ("AsType", "Quantize") and not view.makers(maker.inputs):
            if maker.origin is not node.origin:
                if not view.trains:  # which changes them at each step
                    view.add("conversion", maker, [maker])
            elif maker in view.begins:
                view.add("promotion", first, [maker], view.wide_bytes.pop(first, 0) // 2)


def _attention(view: View, node: Node) -> None:
    if node.name != "Matmul":
        return
    *after, softmax = view.chain(node, node.inputs[:1])[:3]  # with at most a cast between
    *steps, product = view.chain(softmax, softmax.inputs)
    if (softmax.name, product.name) == ("Softmax", "Matmul"):
        q, v = (mx.zeros((1, 1, *view.shape(name)[-2:])) for name in (product.inputs[0], node.inputs[1]))
        why, is_fast = why_unfused(q, v, v, {}, view.trains, False), softmax.origin is node.origin
        if is_fast and MetalGraph.active:  # which has seen the mask and the heads too
            why = MetalGraph.active.unfused.get(node.origin.line)
        # The kernel gives neither its scores nor their softmax to another reader.
        is_shared = any(view.reads[one.outputs[0]] > 1 for one in (*after[1:], *steps, product))
        if is_fast == bool(why) and (is_fast or not is_shared):
            view.add("unfused" if why else "attention", softmax, steps + after[1:], view.moved[softmax], why)


def _norm(view: View, node: Node) -> None:
    """Find a scaling by the root of a sum along the last axis."""
    for root in view.makers(node.inputs) if node.name in _SCALING else ():
        if root.name in ("Sqrt", "Rsqrt") and root.origin is not node.origin:
            *_, total = steps = view.chain(root, root.inputs)
            if total.name == "Sum" and view.shape(total.outputs[0])[-1:] == (1,):
                view.add("norm", root, steps + view.makers(total.inputs))


def _copy(view: View, node: Node) -> None:
    if node.name in ("Concatenate", "SliceUpdate") and node in view.kept:
        old, *parts = node.inputs
        if view.makers(parts) and not view.makers([old]):
            shape, dtype = view.graph.specs[old]
            view.add("copy", node, [], 2 * math.prod(shape) * dtype.size)


def _gather(view: View, node: Node) -> None:
    if node.name in ("GatherMM", "GatherQMM") and not any(node.arguments[-2:]):
        rows, experts = math.prod(view.shape(node.inputs[-1])), view.shape(node.inputs[1])[0]
        if rows > experts:
            view.add("gather", node, [], view.moved[node] * (rows - experts) // rows)


_RULES = (_types, _attention, _norm, _copy, _gather)


def advise(work: Work, mistakes: list[Mistake]) -> tuple[Advice, ...]:
    """Add up the mistakes of each line, with those that its figures show. The largest saving comes first."""
    for key, line in work.by_line.items():
        terms = Counter(line.terms)
        waits = line.waits - terms["overlapped"]
        mistakes.append(("wait", key, waits, LineWork("", "", waits=waits - 1)))
        mistakes.append(("trace", key, "", LineWork("", "", terms={"traced": terms["traced"]})))
    weights, shares, messages = work.weights or METAL, Counter[Any](), {}
    for kind, key, detail, waste in mistakes:
        shares[kind, key] += weights.of_line(waste) / weights.of_work(work)  # type: ignore[assignment]
        messages[kind, key] = _MESSAGES[kind].format(detail)
    return tuple(
        Advice(kind, key, messages[kind, key], share, work.by_line[key].source)
        for (kind, key), share in shares.most_common()
        if share > 0 and key in work.by_line and work.knows("bytes")
    )


def with_unread_state(work: Work, sites: list[Site]) -> Work:
    """Add advice on these lines, whose state no later call reads."""
    lines: list[Mistake] = [
        ("unread", key, "", work.by_line[key]) for site in sites if (key := site.key) in work.by_line
    ]
    advice = [*work.advice, *(one for one in advise(work, lines) if one.kind == "unread")]
    return replace(work, advice=tuple(sorted(advice, key=lambda one: -one.saving)))
