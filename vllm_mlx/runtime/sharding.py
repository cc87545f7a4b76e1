"""Splitting a model's layers across ranks with mlx-lm's own sharding."""

from typing import Any

import mlx.core as mx

from vllm_mlx.runtime.loading import UnsupportedModelError, family


def shard(module: Any, group: mx.distributed.Group) -> None:
    """Keep this rank's part of a lazily loaded module. Embeddings and norms stay whole on every rank."""
    ranks = group.size()
    if not hasattr(module, "shard"):
        raise UnsupportedModelError(
            f"mlx-lm cannot shard {family(module)} models. Leave out --tensor-parallel-size."
        )
    # mlx-lm rounds head counts down without a word, and the model then fails in its first pass.
    for field, label in (("num_attention_heads", "attention"), ("num_key_value_heads", "key-value")):
        heads = getattr(module.args, field, None)
        if heads and heads % ranks:
            raise UnsupportedModelError(
                f"--tensor-parallel-size {ranks} does not divide the model's {heads} {label} heads."
            )
    try:
        module.shard(group)
    except ValueError as error:
        raise UnsupportedModelError(
            f"--tensor-parallel-size {ranks} does not divide the model's layers: {error}"
        ) from error
