"""torch and MLX give their number types the same names, but for bool."""

from typing import TYPE_CHECKING

import mlx.core as mx

if TYPE_CHECKING:
    import torch


def to_mlx_dtype(dtype: "torch.dtype") -> mx.Dtype:
    name = str(dtype).removeprefix("torch.")
    found = getattr(mx, "bool_" if name == "bool" else name, None)
    if not isinstance(found, mx.Dtype):
        raise TypeError(f"MLX has no type for {dtype}.")
    return found


def to_torch_dtype(dtype: mx.Dtype) -> "torch.dtype":
    import torch

    found: torch.dtype = getattr(torch, str(dtype).removeprefix("mlx.core."))
    return found
