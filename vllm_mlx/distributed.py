"""vLLM's device-communicator operations on `mx.distributed`. Needs neither vLLM nor torch."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import mlx.core as mx

from vllm_mlx.serving.dtypes import to_mlx_dtype

__all__ = ["MLXCommunicator"]

# An MLX array, whose result is lazy as ever, or a torch tensor on the CPU, whose result is ready.
Tensor = TypeVar("Tensor")


class MLXCommunicator:
    """Collectives over the given MLX group, else the one that `mlx.launch` set up, else this process alone.

    Every rank must make the same calls in the same order, and evaluate their results.
    The other arguments are those that vLLM passes; only the size of `cpu_group` is looked at.
    """

    def __init__(
        self,
        cpu_group: Any = None,
        device: object = None,
        device_group: object = None,
        unique_name: str = "",
        global_ranks: Sequence[int] | None = None,
        global_world_size: int | None = None,
        use_all2all: bool = False,
        *,
        group: mx.distributed.Group | None = None,
    ) -> None:
        # A process that was given a rank must not quietly carry on alone.
        self.group = mx.distributed.init(strict="MLX_RANK" in os.environ) if group is None else group
        self.rank = self.rank_in_group = self.group.rank()
        self.world_size = self.group.size()
        if cpu_group is not None and cpu_group.size() != self.world_size:
            raise ValueError(f"vLLM's group has {cpu_group.size()} ranks, but MLX's has {self.world_size}.")

    def all_reduce(self, input_: Tensor) -> Tensor:
        """The sum over ranks."""
        return _like(input_, mx.distributed.all_sum(_as_array(input_), group=self.group))

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        """Every rank's input, joined along `dim` in rank order."""
        array = _as_array(input_)
        axis = _axis(array, dim)
        joined = mx.distributed.all_gather(array, group=self.group)
        if axis:
            parts = mx.moveaxis(joined.reshape(self.world_size, *array.shape), 0, axis)
            joined = parts.flatten(axis, axis + 1)
        return _like(input_, joined)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        """This rank's equal part, along `dim`, of the sum over ranks."""
        array = _as_array(input_)
        axis = _axis(array, dim)
        if array.shape[axis] % self.world_size:
            raise ValueError(
                f"Dimension {dim} of {array.shape} does not divide among {self.world_size} ranks."
            )
        # The ring back end has no sum_scatter.
        total = mx.distributed.all_sum(array, group=self.group)
        return _like(input_, mx.split(total, self.world_size, axis)[self.rank])

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        """As `all_gather` on rank `dst`, and None elsewhere."""
        self._check_rank(dst)
        joined = self.all_gather(_as_array(input_), dim)
        # The ranks that drop the result must still take part.
        mx.eval(joined)
        return _like(input_, joined) if self.rank == dst else None

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Rank `src`'s tensor. A torch tensor is also filled in place, as vLLM expects."""
        self._check_rank(src)
        array = _as_array(tensor)
        # MLX has no broadcast. Adding zeros to the bytes, and not to the numbers, keeps every bit.
        raw = array.reshape(-1).view(mx.uint8)
        total = mx.distributed.all_sum(raw if self.rank == src else mx.zeros_like(raw), group=self.group)
        received = _like(tensor, total.view(array.dtype).reshape(array.shape))
        return received if isinstance(tensor, mx.array) else cast(Tensor, cast(Any, tensor).copy_(received))

    def send(self, tensor: object, dst: int | None = None) -> None:
        """Send to `dst`, by default the next rank, and wait. A ring reaches only its neighbours."""
        mx.eval(mx.distributed.send(_as_array(tensor), self._peer(dst, 1), group=self.group))

    def recv(self, size: Sequence[int], dtype: Any, src: int | None = None) -> Any:
        """Wait for what `src`, by default the previous rank, sends. A torch dtype gives a torch tensor."""
        is_mlx = isinstance(dtype, mx.Dtype)
        array = mx.distributed.recv(
            tuple(size), dtype if is_mlx else to_mlx_dtype(dtype), self._peer(src, -1), group=self.group
        )
        mx.eval(array)
        return array if is_mlx else _to_torch(array)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        mx.eval(self.all_reduce(mx.array(0)))

    def destroy(self) -> None:
        """MLX keeps a group until the process ends."""

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.world_size:
            raise ValueError(f"There is no rank {rank} in a group of {self.world_size}.")

    def _peer(self, rank: int | None, step: int) -> int:
        peer = (self.rank + step) % self.world_size if rank is None else rank
        self._check_rank(peer)
        if peer == self.rank:
            raise ValueError(f"Rank {peer} cannot send to or receive from itself.")
        return peer


def _axis(array: mx.array, dim: int) -> int:
    if not -array.ndim <= dim < array.ndim:
        raise ValueError(f"There is no dimension {dim} in shape {array.shape}.")
    return dim % array.ndim


def _as_array(tensor: Any) -> mx.array:
    if isinstance(tensor, mx.array):
        return tensor
    if not type(tensor).__module__.startswith("torch"):
        raise TypeError(f"Expected an MLX array or a torch tensor, not {type(tensor).__name__}.")
    return mx.array(tensor.detach().contiguous(), dtype=to_mlx_dtype(tensor.dtype))


def _like(original: Tensor, array: mx.array) -> Tensor:
    return cast(Tensor, array if isinstance(original, mx.array) else _to_torch(array))


def _to_torch(array: mx.array) -> Any:
    import numpy as np
    import torch

    if array.dtype == mx.bfloat16:  # which NumPy lacks
        return torch.from_numpy(np.array(array.view(mx.int16))).view(torch.bfloat16)
    return torch.from_numpy(np.array(array))
