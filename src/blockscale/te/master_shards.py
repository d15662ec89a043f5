"""Casts the shards of master weights into quantized weights, whose bytes the ranks then gather.

Ranks share only the maxima of the blocks. Each casts a matrix that has its own shard, and
elsewhere each block's maximum. That gives the scales of the whole weight, and the shard's bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_private import mark_written
from .buffers import COLUMNWISE, ROWWISE, QuantizedTensorStorage
from .dtypes import refuse
from .places import as_matrix
from .tensors import QuantizedTensor

__all__ = [
    "cast_master_weights_to_fp8",
    "post_all_gather_processing",
    "quantize_master_weights",
    "replace_raw_data",
]


class _Shard(NamedTuple):
    """One direction of the part of a weight that this rank casts."""

    whole: QuantizedTensorStorage
    axis: int
    #: Flat, and empty on a rank without a shard.
    values: Tensor
    start: int
    #: The bytes that it fills.
    codes: Tensor


def _whole_of(weight: Any) -> QuantizedTensorStorage:
    if not isinstance(weight, QuantizedTensor) or not weight._is_whole:
        raise TypeError(f"a weight must be a whole QuantizedTensor, got {type(weight).__name__}")
    if not weight._whole._has(ROWWISE):
        raise ValueError("a weight needs rowwise data, which is what the ranks gather")
    return weight._whole


def _gathered_axes(whole: QuantizedTensorStorage) -> list[int]:
    """The directions in the order of the weight's elements. Any other is their transpose."""
    if not whole._TRANSPOSES:
        return whole._axes()
    is_transpose = whole._format().block_lines != 1 and not whole._with_rht
    if whole._has(COLUMNWISE) and not is_transpose:
        raise refuse("shards of a weight whose columnwise data has other blocks; use 2D blocks")
    return [ROWWISE]


def _shards_of(weight: Any, master: Tensor | None, start: int | None, out: Any) -> list[_Shard]:
    whole = _whole_of(weight)
    if getattr(whole._get_quantizer(), "nvfp4_use_4over6", False):
        raise refuse("shards of a weight with nvfp4_use_4over6")
    if whole._format().has_line_scales:
        raise refuse("shards of a weight with row_scaled_nvfp4")
    if master is None:
        master, start, out = torch.empty(0, device=weight.device), 0, None
    count, in_a_byte = master.numel(), 8 // whole._format().element.bits
    if start is None or not 0 <= start <= weight.numel() - count:
        raise ValueError(
            f"a shard of {count} elements from offset {start} is not within a weight of "
            f"{weight.numel()}"
        )
    if in_a_byte > 1 and (start % 2 or count % 2 or weight.shape[-1] % 2):
        raise ValueError(f"a shard of {count} elements from offset {start} splits a byte of FP4")
    axes, part = _gathered_axes(whole), slice(start // in_a_byte, (start + count) // in_a_byte)
    if out is None:
        buffers = [getattr(whole, whole._NAMES[axis].data) for axis in axes]
        outs = [buffer.view(-1)[part] if count else buffer.new_empty(0) for buffer in buffers]
    else:
        outs = list(out) if isinstance(out, (tuple, list)) else [getattr(out, "_data", out)]
        if [(o.dtype, o.numel()) for o in outs] != [(torch.uint8, count // in_a_byte)] * len(axes):
            raise ValueError(
                f"fsdp_shard_model_weights must have {len(axes)} uint8 tensors of "
                f"{count // in_a_byte} elements for this weight"
            )
    values = master.detach().reshape(-1)
    return [_Shard(whole, axis, values, start, o) for axis, o in zip(axes, outs, strict=True)]


def _block(shard: _Shard) -> tuple[int, int]:
    format = shard.whole._format()
    if format.is_one_block:
        return as_matrix(shard.whole._shape)
    is_square = getattr(shard.whole._quantizer, "with_2d_quantization", False)
    sides = format.block_length if is_square else format.block_lines, format.block_length
    return sides if shard.axis == ROWWISE else sides[::-1]


def _placed(shard: _Shard, matrix: Tensor) -> Tensor:
    """Values pass through the weight's dtype, as those of a model with 16-bit weights do."""
    matrix.view(-1)[shard.start : shard.start + len(shard.values)] = shard.values
    return matrix


def _own_maxima(shard: _Shard) -> Tensor:
    (rows, columns), (height, width) = as_matrix(shard.whole._shape), _block(shard)
    matrix = _placed(shard, shard.values.new_zeros(rows, columns, dtype=shard.whole._dtype)).abs_()
    if rows % height or columns % width:
        matrix = F.pad(matrix, (0, -columns % width, 0, -rows % height))
    return matrix.view(-1, height, matrix.shape[1] // width, width).amax((1, 3)).float()


def _cast(shard: _Shard, maxima: Tensor) -> None:
    whole, (height, width) = shard.whole, _block(shard)
    rows, columns = as_matrix(whole._shape)
    blocks = maxima.to(whole._dtype)[:, None, :, None].repeat(1, height, 1, width)
    matrix = blocks.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()
    quantizer = whole._get_quantizer().copy()
    quantizer.set_usage(rowwise=shard.axis == ROWWISE, columnwise=shard.axis == COLUMNWISE)
    quantizer.internal, quantizer.optimize_for_gemm = True, whole._with_gemm_swizzled_scales
    cast = quantizer(_placed(shard, matrix).view(whole._shape))
    names = whole._NAMES[shard.axis]
    for name in filter(None, (names.scales, names.amax)):
        getattr(whole, name).copy_(getattr(cast, name))
    first = shard.start * whole._format().element.bits // 8
    shard.codes.view(-1).copy_(getattr(cast, names.data).view(-1)[first:][: shard.codes.numel()])


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Sequence[Any] | None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Cast this rank's flat shard of each master into its weight, with the scales of the whole.

    All ranks of `group` must call it with the same weights, and then gather the weights' data.

    Args:
        master_weights, start_offsets: each shard and its place in the flat weight, or `None`.
        fsdp_shard_model_weights: uint8 tensors that take the shards' bytes, in place of the
            weights. MXFP8 has a tuple of them, with one for each direction.
        manual_post_all_gather_processing: keeps the columnwise data of formats in which it is a
            transpose, for `post_all_gather_processing` to refresh. Otherwise it is dropped.
    """
    outs = fsdp_shard_model_weights or [None] * len(model_weights)
    arguments = zip(model_weights, master_weights, start_offsets, outs, strict=True)
    shards = [shard for each in arguments for shard in _shards_of(*each)]
    if not shards:
        return
    own = list(map(_own_maxima, shards))
    maxima = torch.cat([each.view(-1) for each in own])
    if group is not None or torch.distributed.is_initialized():
        # As integers, magnitudes keep their order and NaN is the largest, in every backend.
        torch.distributed.all_reduce(
            maxima.view(torch.int32), torch.distributed.ReduceOp.MAX, group
        )
    for shard, mine, found in zip(shards, own, maxima.split([m.numel() for m in own]), strict=True):
        _cast(shard, found.view_as(mine))
    for weight in model_weights:
        if clear := getattr(weight, "clear_high_precision_init_val", None):
            clear()
        if weight._TRANSPOSES and not manual_post_all_gather_processing:
            weight.update_usage(columnwise_usage=False)
    mark_written(model_weights)


cast_master_weights_to_fp8 = quantize_master_weights


@torch.no_grad()
def post_all_gather_processing(model_weights: Tensor | Sequence[Tensor]) -> None:
    """Make the columnwise data from the gathered rowwise data, in place if a weight has any.

    Plain tensors and MXFP8, whose directions are both gathered, stay as they are.
    """
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if not isinstance(weight, QuantizedTensor) or not weight._TRANSPOSES:
            continue
        whole = _whole_of(weight)
        if whole._has(COLUMNWISE):  # a CUDA graph may have the addresses
            rowwise, columnwise = ([*filter(None, whole._NAMES[a])] for a in (ROWWISE, COLUMNWISE))
            new = whole._like(whole._shape, {name: getattr(whole, name) for name in rowwise})
            new.update_usage(columnwise_usage=True)
            for name in columnwise:
                getattr(whole, name).copy_(getattr(new, name))
        elif whole._format().block_lines != 1:
            whole.update_usage(columnwise_usage=True)
        mark_written((weight,))


@torch.no_grad()
def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Move the rowwise bytes of `tensor` into `new_raw_data`, which holds them from then on."""
    whole = _whole_of(tensor)
    if not whole._TRANSPOSES:
        raise refuse("replace_raw_data for MXFP8, whose columnwise data would be left behind")
    name = whole._NAMES[ROWWISE].data
    old = getattr(whole, name)
    if (new_raw_data.dtype, new_raw_data.shape) != (old.dtype, old.shape):
        raise ValueError(
            f"new_raw_data must be {old.dtype} of shape {tuple(old.shape)}, got "
            f"{new_raw_data.dtype} of shape {tuple(new_raw_data.shape)}"
        )
    setattr(whole, name, new_raw_data.copy_(old))
