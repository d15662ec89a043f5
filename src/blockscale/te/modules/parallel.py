"""Tensor and sequence parallelism: what ranks exchange before and after their GEMMs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_Collective = Callable[[Tensor, Any], Tensor]


def shard_size(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{name} is {size}, which {ranks} tensor-parallel ranks cannot share")
    return size // ranks


def sharded_along(axis: int) -> dict[str, Any]:
    """The attributes by which Megatron knows a parameter's shard."""
    return {"tensor_model_parallel": True, "partition_dim": axis, "partition_stride": 1}


def _same(x: Tensor, group: Any) -> Tensor:
    return x


def _sum(x: Tensor, group: Any) -> Tensor:
    """In place, since it only gets the results of GEMMs, which nothing else reads."""
    x = x.contiguous()
    dist.all_reduce(x, group=group)
    return x


def _gather(x: Tensor, group: Any) -> Tensor:
    whole = x.new_empty((len(x) * group.size(), *x.shape[1:]))
    _all_gather(whole, x.contiguous(), group=group)
    return whole


def _scatter_sum(x: Tensor, group: Any) -> Tensor:
    part = x.new_empty((shard_size("the sequence's length", len(x), group.size()), *x.shape[1:]))
    _reduce_scatter(part, x.contiguous(), group=group)
    return part


def _newest(*names: str) -> Any:
    """torch has renamed these, and warns of the old names."""
    return next((getattr(dist, name) for name in names if hasattr(dist, name)), None)


_all_gather = _newest("all_gather_single", "all_gather_into_tensor")
_reduce_scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, there: _Collective, back: _Collective) -> Tensor:
        ctx.group, ctx.back = group, back
        y = there(x, group)
        if there is _sum and y is x:
            ctx.mark_dirty(x)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, ctx.group), None, None, None


def before_columns(x: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """The input of a layer whose ranks each have some of the outputs."""
    pair = (_gather, _scatter_sum) if sequence_parallel else (_same, _sum)
    whole: Tensor = _Exchange.apply(x, group, *pair)
    return whole


def after_rows(y: Tensor, group: Any, sequence_parallel: bool) -> Tensor:
    """The result of a layer whose ranks each have a part of its sums."""
    pair = (_scatter_sum, _gather) if sequence_parallel else (_sum, _same)
    total: Tensor = _Exchange.apply(y, group, *pair)
    return total
