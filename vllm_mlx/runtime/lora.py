"""LoRA adapters: a low-rank product added to a linear layer's output, in the rows that ask for it.

Layers are changed only for the length of a pass that has an adapter, so other passes cost what they did.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Seq
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear
from mlx_lm.models.cache import make_prompt_cache

# Takes a layer's input and output, and returns the output to use.
Hook = Callable[[mx.array, mx.array], mx.array]
# transformers, mlx-lm and mlx-vlm each nest the same layers in a different choice of these.
_WRAPPERS = ("base_model", "model", "language_model", "text_model")
# Primes, so that no other axis is taken for them.
_PROBE_ROWS, _PROBE_TOKENS = 7, 11


@dataclass(frozen=True, eq=False)
class Target:
    """A linear layer that an adapter can change."""

    layer: Any
    inputs: int
    outputs: int

    def __hash__(self) -> int:
        return id(self.layer)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and other.layer is self.layer


@dataclass(frozen=True)
class Update:
    """Adds `x @ down.T @ up.T`. The adapter's scale is part of `up`."""

    down: mx.array
    up: mx.array

    def add(self, x: mx.array, y: mx.array, mask: mx.array | None) -> mx.array:
        """`mask` marks which of `down`'s outputs each row gets, unless every row gets all."""
        down, up = self._for_one_row if x.ndim == 3 and len(x) == 1 else self._transposed
        low = x @ down
        if mask is not None:
            low = mx.where(mask, low.reshape(len(mask), -1, len(up)) if x.ndim == 2 else low, 0)
        return mx.addmm(y, low.flatten(0, -2) if x.ndim == 2 else low, up)

    @functools.cached_property
    def _transposed(self) -> tuple[mx.array, mx.array]:
        # At first use: an adapter may be read in a thread that must start no MLX operation.
        return self.down.T, self.up.T

    @functools.cached_property
    def _for_one_row(self) -> tuple[mx.array, mx.array]:
        """With a leading axis, each product needs two reshapes fewer."""
        return self.down.T[None], self.up.T[None]


@dataclass(frozen=True, eq=False)
class Lora:
    updates: Mapping[Target, Update]
    digest: str  # equal only for adapters with the same weights


# The adapters that make up a joined update, in order, each with its rank.
Ranks = tuple[tuple[Lora, int], ...]
Joined = Mapping[Target, tuple[Update, Ranks]]


def layer_name(path: str) -> str:
    """A layer's path in the form that all libraries share, such as `layers.0.mlp.up_proj`."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def find_targets(module: Any) -> dict[str, Target]:
    """By `layer_name`, the linear layers that run on text, with an input in which rows can be told apart.

    The passes that show this are built and never run.
    """
    layers = {
        path: layer for path, layer in module.named_modules() if isinstance(layer, Linear | QuantizedLinear)
    }
    long, short = (_probe(module, layers, tokens) for tokens in (_PROBE_TOKENS, 1))
    return {layer_name(path): target for path, target in long.items() if path in short}


def _probe(module: Any, layers: Mapping[str, Any], tokens: int) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    unclear = set()

    def record(path: str, x: mx.array, y: mx.array) -> mx.array:
        targets[path] = Target(layers[path], x.shape[-1], y.shape[-1])
        if x.shape[-3:-1] not in ((_PROBE_ROWS, tokens), (_PROBE_ROWS * tokens,)):
            unclear.add(path)
        return y

    with _hooked([(layer, functools.partial(record, path)) for path, layer in layers.items()]):
        module(mx.zeros((_PROBE_ROWS, tokens), mx.int32), cache=make_prompt_cache(module))
    return {path: target for path, target in targets.items() if path not in unclear}


def join_loras(loras: Iterable[Lora | None]) -> Joined:
    """Each layer's updates as one of a higher rank, so that it adds two products for any number of them."""
    updates: defaultdict[Target, dict[Lora, Update]] = defaultdict(dict)
    for lora in filter(None, dict.fromkeys(loras)):
        for target, update in lora.updates.items():
            updates[target][lora] = update
    return {
        target: (_sum(list(parts.values())), tuple((lora, len(part.down)) for lora, part in parts.items()))
        for target, parts in updates.items()
    }


def _sum(updates: list[Update]) -> Update:
    if len(updates) == 1:
        return updates[0]
    return Update(
        mx.concatenate([update.down for update in updates]),
        mx.concatenate([update.up for update in updates], axis=1),
    )


def with_loras(
    forward: Callable[..., mx.array], loras: Seq[Lora | None], joined: Joined | None = None
) -> Callable[..., mx.array]:
    """`forward` for rows with these adapters. A row with None gets the base model.

    Joining copies the weights, so passes that are alive together should share one `joined`.
    """
    if not any(loras):
        return forward

    @functools.cache
    def mask_for(ranks: Ranks) -> mx.array | None:
        uses = [[row is lora for lora, rank in ranks for _ in range(rank)] for row in loras]
        return None if all(map(all, uses)) else mx.array(uses)[:, None]

    hooks = [
        (target.layer, functools.partial(update.add, mask=mask_for(ranks)))
        for target, (update, ranks) in (joined or join_loras(loras)).items()
    ]

    def run(*args: Any) -> mx.array:
        with _hooked(hooks):
            return forward(*args)

    return run


@contextmanager
def _hooked(hooks: Seq[tuple[Any, Hook]]) -> Iterator[None]:
    # Past `Module.__setattr__`, which is slow for something done at every step.
    stock_classes: list[type] = [type(layer) for layer, _ in hooks]
    for (layer, hook), stock in zip(hooks, stock_classes, strict=True):
        vars(layer)["lora_hook"] = hook
        object.__setattr__(layer, "__class__", _calling_hook(stock))
    try:
        yield
    finally:
        for (layer, _), stock in zip(hooks, stock_classes, strict=True):
            vars(layer).pop("lora_hook", None)
            object.__setattr__(layer, "__class__", stock)


@functools.cache
def _calling_hook(stock: Any) -> type:
    def call(layer: Any, x: mx.array) -> Any:
        return layer.lora_hook(x, stock.__call__(layer, x))

    return type(stock.__name__, (stock,), {"__call__": call})
