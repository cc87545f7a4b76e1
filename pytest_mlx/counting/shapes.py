"""The shapes of pending operations, from MLX's export. It merges equal operations, and refuses some."""

import re
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from pytest_mlx.measure.graph import (
    COLLECTIVES,
    Graph,
    Node,
    Spec,
    UnreadableError,
    gathered,
    kind_of,
    on_deep_stack,
)

_REFUSAL = re.compile(r"Unable to get state for primitive (\w+(?: AllReduce| ReduceScatter)?)")
_DROPPED_BY_EXPORT = frozenset({"Copy", "StopGradient"})
_AS_WRITTEN = {
    "CustomTransforms": "mx.checkpoint or mx.custom_function",
    "CustomKernel": "a custom kernel",
    "Load": "a lazy mx.load",
} | dict.fromkeys(COLLECTIVES, "mx.distributed")


def as_written(kind: str) -> str:
    """Return an operation's name with what the user wrote to get it, where that differs."""
    return f"{_AS_WRITTEN[kind]} ({kind})" if kind in _AS_WRITTEN else kind


class RefusedError(UnreadableError):
    def __init__(self, kind: str) -> None:
        super().__init__(f"the function uses {as_written(kind)}, whose shapes MLX does not give")


def export(
    listed: Graph, arrays: Sequence[mx.array], given: Sequence[mx.array] = (), kept: Sequence[mx.array] = ()
) -> Graph:
    """Return the operations that `arrays` need, with shapes. `listed` is their listing."""
    root = gathered([*arrays, *given, *kept])
    records: list[dict[str, Any]] = []
    try:
        # MLX rewires the outputs of an export, so `arrays` are behind a root of ours. It never merges
        # outputs, which keeps two inputs apart that were made alike.
        on_deep_stack(lambda: mx.export_function(records.append, lambda: [root, *given]))
        nodes, specs = _parsed(records)
        names = _copy_names(
            listed, nodes, root_name=next(r for r in records if "outputs" in r)["outputs"][0][0]
        )
    except Exception as error:  # the API is experimental: a change to it must cost only the count
        if refusal := _REFUSAL.search(str(error)):
            raise RefusedError(kind_of(refusal[1])) from None
        raise UnreadableError(f"mx.export_function has changed ({error!r:.80})") from None
    first_kept = len(arrays) + len(given)
    return Graph(
        nodes,
        names[: len(arrays)],
        specs,
        frozenset(names[len(arrays) : first_kept]),
        frozenset(names[first_kept:]),
    )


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
    twins = dict(zip(listed.roots, roots, strict=False))
    for node in reversed(listed.nodes):
        name = next(twins[one] for one in node.outputs if one in twins)
        if node.name in _DROPPED_BY_EXPORT:
            twins[node.inputs[0]] = name
        else:
            producers[name].name, producers[name].origin = node.name, node.origin
            twins.update(zip(node.inputs, producers[name].inputs, strict=True))
    return roots
