"""Tensor parallelism: a Linear whose weight is a DTensor computes on its shards."""

from collections.abc import Callable
from typing import Any

import torch

from ...checks import is_dtensor
from ...distributed.maxima import Split
from ...layouts import cdiv, contiguous_strides
from ..recipes import Recipe


def split_of(weight: Any, recipe: Recipe) -> Split | None:
    """How a DTensor weight is divided. Raises unless the shards give the whole's bytes."""
    mesh, (placement, *others) = weight.device_mesh, weight.placements
    if others or placement.is_partial():
        raise ValueError(
            f"the weight must be sharded or replicated on a 1-D mesh, got {weight.placements}; "
            "under FSDP2 call the module, and not its forward method"
        )
    if placement.is_replicate():
        return None
    axis = placement.dim
    length = weight.shape[axis]
    shard = cdiv(length, mesh.size())
    # The weight is blocked along both axes, and the activations beside it along this one.
    formats = recipe.weight, recipe.input if axis else recipe.gradient
    side = max(format.block_length if format else 0 for format in formats)
    if side and shard % side and shard < length:
        raise ValueError(
            f"{'in' if axis else 'out'}_features={length} over {mesh.size()} ranks gives shards of "
            f"{shard}, which cut this recipe's blocks of {side}; use a multiple of "
            f"{side * mesh.size()}, fewer ranks, or the recipe fp8 or fp8_row"
        )
    return Split(axis, mesh.get_group().group_name)


def on_shards(
    compute: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor],
    x: Any,
    weight: Any,
    bias: Any,
    split: Split | None,
) -> torch.Tensor:
    """`compute` of the local tensors, as the DTensor that `F.linear` would give."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not is_dtensor(x):
        raise TypeError("the weight is a DTensor, so the input must be one too")
    last, axis = x.dim() - 1, None if split is None else split.axis
    x = x.redistribute(placements=[Shard(last) if axis == 1 else Replicate()])
    # Each rank has some of the outputs, and so a part of the sum that is the input's gradient.
    local = x.to_local(grad_placements=[Partial()] if axis == 0 else None)
    is_fused = bias is not None and axis != 1
    y = compute(local, weight.to_local(), bias.to_local() if is_fused else None)

    placement = Replicate() if axis is None else Partial() if axis == 1 else Shard(last)
    shape = torch.Size([*x.shape[:-1], weight.shape[0]])
    y = DTensor.from_local(
        y, weight.device_mesh, [placement], shape=shape, stride=contiguous_strides(shape)
    )
    return y if bias is None or is_fused else y + bias.to(y.dtype)
