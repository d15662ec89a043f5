"""The casts and swizzles of `transformer_engine_torch`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..checks import check_dense, check_input, check_list_like
from ..formats import FLOAT_DTYPES
from ..layouts import DIRECTIONS, matrix_shape
from ..ops.planning.plans import PLAIN_TYPES
from ..tensor import QuantizedTensor as GroupedTensor
from .buffers import COLUMNWISE, ROWWISE, QuantizedTensorStorage, set_swizzled
from .casting import Quantizer, cast_list, check_source
from .dtypes import DType, TE_DType, refuse
from .quantizers import Float8BlockQuantizer, Float8Quantizer, MXFP8Quantizer

__all__ = [
    "dequantize",
    "group_quantize",
    "grouped_swizzle_for_gemm",
    "multi_tensor_quantize",
    "multi_tensor_swizzle_scales_for_gemm_",
    "multi_tensor_swizzle_scales_for_gemm_unchecked_",
    "quantize",
    "split_quantize",
    "swizzle_scales_for_gemm_",
]

_OUTPUT_DTYPES = {TE_DType[dtype]: dtype for dtype in FLOAT_DTYPES}


def _check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def _check_skippable(name: str, flag: object, output: object) -> None:
    if output is None and flag is not None:
        raise ValueError(f"{name} needs output: without it a skipped cast has nothing to return")


def _check_pair(output: Any) -> None:
    """So that the second cast cannot refuse its part after the first has written."""
    check_list_like("output", output, "the list of directions", range(2))
    for index, part in enumerate(output):
        _check_type(f"output[{index}]", part, GroupedTensor)
    row, column = output
    expected = row._encoding._replace(direction="columnwise"), row.shape, row.device
    if (column._encoding, column.shape, column.device) != expected:
        raise ValueError(f"output must be both directions of one cast, got {row} and {column}")


def _empty_like(x: Tensor, quantizer: Quantizer) -> Any:
    check_source(x, "tensor")
    return quantizer._allocate(x.shape, x.dtype, x.device)


def quantize(
    tensor: Tensor, quantizer: Quantizer, output: Any = None, noop: Tensor | None = None
) -> Any:
    """Cast `tensor` into `output` or a new tensor, with no gradient. A `noop` flag that is not
    zero skips the cast."""
    _check_type("quantizer", quantizer, Quantizer)
    _check_skippable("noop", noop, output)
    output = _empty_like(tensor, quantizer) if output is None else output
    return quantizer.update_quantized(tensor, output, noop_flag=noop)


def dequantize(input: QuantizedTensorStorage, otype: DType) -> Tensor:
    """Decode `input` to a plain tensor of `otype`, with no gradient."""
    _check_type("input", input, QuantizedTensorStorage)
    if otype not in _OUTPUT_DTYPES:
        raise ValueError(f"otype must be DType.kFloat32, kFloat16 or kBFloat16, got {otype!r}")
    return input._decode(_OUTPUT_DTYPES[otype])


def multi_tensor_quantize(
    tensor_list: Sequence[Tensor], quantizer_list: Sequence[Quantizer]
) -> list[Any]:
    """Cast each tensor with its quantizer. Equal MXFP8 or blockwise ones share a launch."""
    check_list_like("quantizer_list", quantizer_list, "tensor_list", tensor_list)
    for index, quantizer in enumerate(quantizer_list):
        _check_type(f"quantizer_list[{index}]", quantizer, Quantizer)
    results = list(map(_empty_like, tensor_list, quantizer_list))
    batches: dict[Any, list[Any]] = defaultdict(list)
    for x, quantizer, result in zip(tensor_list, quantizer_list, results, strict=True):
        is_plain = type(x) in PLAIN_TYPES and x.dim() > 0
        if is_plain and type(quantizer) in (MXFP8Quantizer, Float8BlockQuantizer):
            targets = quantizer._prepare(x, result._owner())
            batches[targets.request, targets.transposes, x.device].append((x, targets))
        else:
            quantizer.update_quantized(x, result)
    for batch in batches.values():
        cast_list(*zip(*batch, strict=True))
    return results


def split_quantize(
    tensor: Tensor,
    split_sections: Sequence[int],
    quantizer_list: Sequence[Quantizer],
    disable_bulk_allocation: bool = False,
) -> list[Any]:
    """`multi_tensor_quantize` of the parts of `tensor.split(split_sections)`. Results share no
    buffers, whatever `disable_bulk_allocation` says."""
    check_input(tensor)
    sections = list(split_sections)
    if sum(sections) != len(tensor) or any(size < 0 for size in sections):
        raise ValueError(f"split_sections must be sizes that sum to {len(tensor)}, got {sections}")
    return multi_tensor_quantize(tensor.split_with_sizes(sections), quantizer_list)


def group_quantize(
    tensor: Tensor,
    quantizer: Any,
    num_tensors: int,
    first_dims: Tensor | None,
    last_dims: Tensor | None = None,
    tensor_offsets: Tensor | None = None,
    noop_flag: Tensor | None = None,
    output: Any = None,
) -> Any:
    """The result of `blockscale.quantize_grouped`, or a pair if the quantizer has both directions.

    `first_dims` has the rows of each of the `num_tensors` groups, which without it are equal.
    `output` is an earlier result to cast into, unless `noop_flag` is set. `last_dims` and
    `tensor_offsets` are not supported.
    """
    _check_type("quantizer", quantizer, Quantizer)
    check_input(tensor)
    format, axes = quantizer._format(), quantizer._axes()
    for option, is_used in {
        "last_dims": last_dims is not None,
        "tensor_offsets": tensor_offsets is not None,
        "delayed scaling": isinstance(quantizer, Float8Quantizer),
        "with_rht": quantizer._flags().get("_with_rht"),
        "with_amax_reduction": getattr(quantizer, "with_amax_reduction", False),
        "amax_epsilon": getattr(quantizer, "amax_epsilon", 0),
    }.items():
        if is_used:
            raise refuse(f"{option} in group_quantize")
    if first_dims is None:
        rows, _ = matrix_shape(tensor.shape)
        if num_tensors < 1 or rows % num_tensors:
            raise ValueError(
                f"without first_dims, {rows} rows must fill {num_tensors} equal groups"
            )
        first_dims = tensor.new_full((num_tensors,), rows // num_tensors, dtype=torch.int64)
    check_dense("first_dims", first_dims)
    if first_dims.shape != (num_tensors,):
        raise ValueError(
            f"first_dims must have shape ({num_tensors},), got {tuple(first_dims.shape)}"
        )

    _check_skippable("noop_flag", noop_flag, output)
    outs = [output] * len(axes)
    if output is not None and len(axes) == 2:
        _check_pair(outs := output)
    is_stochastic = getattr(quantizer, "stochastic_rounding", False)
    results = tuple(
        ops.quantize_grouped(
            tensor,
            first_dims,
            format,
            direction=DIRECTIONS[axis],
            layout="swizzled" if quantizer._swizzles(format) else "linear",
            out=out,
            skip=noop_flag,
            rounding="stochastic" if is_stochastic else "nearest",
        )
        for axis, out in zip(axes, outs, strict=True)
    )
    return results if len(results) == 2 else results[0]


def swizzle_scales_for_gemm_(tensor: QuantizedTensorStorage) -> None:
    """Replace the scales of each direction by swizzled ones, if the format has that layout."""
    _check_type("tensor", tensor, QuantizedTensorStorage)
    set_swizzled([tensor], True)


def multi_tensor_swizzle_scales_for_gemm_(
    tensors: Sequence[QuantizedTensorStorage], rowwise_usage: bool, columnwise_usage: bool
) -> None:
    """`swizzle_scales_for_gemm_` for a list. Each tensor must have the one direction that is
    named. Its other direction is swizzled too, since one flag tells the layout of both."""
    if bool(rowwise_usage) == bool(columnwise_usage):
        raise ValueError("give exactly one of rowwise_usage and columnwise_usage")
    axis = COLUMNWISE if columnwise_usage else ROWWISE
    for index, tensor in enumerate(tensors):
        _check_type(f"tensors[{index}]", tensor, QuantizedTensorStorage)
        if tensor._format().has_byte_scales and not tensor._owner()._has(axis):
            raise ValueError(f"tensors[{index}] has no {DIRECTIONS[axis]} data")
    set_swizzled(tensors, True)


multi_tensor_swizzle_scales_for_gemm_unchecked_ = multi_tensor_swizzle_scales_for_gemm_


def grouped_swizzle_for_gemm(tensor: Any, rowwise: bool, columnwise: bool) -> None:
    """Swizzle the scales of the chosen directions of a result of `group_quantize`, in place."""
    parts = list(tensor) if isinstance(tensor, (tuple, list)) else [tensor]
    for part in parts:
        _check_type("tensor", part, GroupedTensor)
    wanted = {name for name, used in (("rowwise", rowwise), ("columnwise", columnwise)) if used}
    if missing := wanted - {part.direction for part in parts}:
        raise ValueError(f"tensor has no {missing.pop()} data")
    for part in parts:
        if part.direction in wanted:
            new = ops.swizzle(part)
            part._encoding, part._buffers, part._signature = new._encoding, new._buffers, None
