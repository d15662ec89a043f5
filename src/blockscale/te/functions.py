"""The casts and swizzles of `transformer_engine_torch`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_input, check_list_like
from ..formats import FLOAT_DTYPES
from ..layouts import DIRECTIONS
from ..ops.planning.plans import PLAIN_TYPES
from .buffers import COLUMNWISE, ROWWISE, QuantizedTensorStorage, set_swizzled
from .casting import Quantizer, cast_list, check_source
from .dtypes import DType, TE_DType
from .quantizers import Float8BlockQuantizer, MXFP8Quantizer

__all__ = [
    "dequantize",
    "multi_tensor_quantize",
    "multi_tensor_swizzle_scales_for_gemm_",
    "multi_tensor_swizzle_scales_for_gemm_unchecked_",
    "quantize",
    "split_quantize",
    "swizzle_scales_for_gemm_",
]

_OUTPUT_DTYPES = {TE_DType[dtype]: dtype for dtype in FLOAT_DTYPES}


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_skippable(name: str, flag: object, output: object) -> None:
    if output is None and flag is not None:
        raise ValueError(f"{name} needs output: without it a skipped cast has nothing to return")


def output_dtype(otype: DType) -> torch.dtype:
    if otype not in _OUTPUT_DTYPES:
        raise ValueError(f"otype must be DType.kFloat32, kFloat16 or kBFloat16, got {otype!r}")
    return _OUTPUT_DTYPES[otype]


def _empty_like(x: Tensor, quantizer: Quantizer) -> Any:
    check_source(x, "tensor")
    return quantizer._allocate(x.shape, x.dtype, x.device)


def quantize(
    tensor: Tensor, quantizer: Quantizer, output: Any = None, noop: Tensor | None = None
) -> Any:
    """Cast `tensor` into `output` or a new tensor, with no gradient. A `noop` flag that is not
    zero skips the cast."""
    check_type("quantizer", quantizer, Quantizer)
    check_skippable("noop", noop, output)
    output = _empty_like(tensor, quantizer) if output is None else output
    return quantizer.update_quantized(tensor, output, noop_flag=noop)


def dequantize(input: QuantizedTensorStorage, otype: DType) -> Tensor:
    """Decode `input` to a plain tensor of `otype`, with no gradient."""
    check_type("input", input, QuantizedTensorStorage)
    return input._decode(output_dtype(otype))


def multi_tensor_quantize(
    tensor_list: Sequence[Tensor], quantizer_list: Sequence[Quantizer]
) -> list[Any]:
    """Cast each tensor with its quantizer. Equal MXFP8 or blockwise ones share a launch."""
    check_list_like("quantizer_list", quantizer_list, "tensor_list", tensor_list)
    for index, quantizer in enumerate(quantizer_list):
        check_type(f"quantizer_list[{index}]", quantizer, Quantizer)
    results = list(map(_empty_like, tensor_list, quantizer_list))
    batches: dict[Any, list[Any]] = defaultdict(list)
    for x, quantizer, result in zip(tensor_list, quantizer_list, results, strict=True):
        is_plain = type(x) in PLAIN_TYPES and x.dim() > 0
        has_options = getattr(quantizer, "amax_epsilon", 0)
        if (
            is_plain
            and type(quantizer) in (MXFP8Quantizer, Float8BlockQuantizer)
            and not has_options
        ):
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


def swizzle_scales_for_gemm_(tensor: QuantizedTensorStorage) -> None:
    """Replace the scales of each direction by swizzled ones, if the format has that layout."""
    check_type("tensor", tensor, QuantizedTensorStorage)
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
        check_type(f"tensors[{index}]", tensor, QuantizedTensorStorage)
        if tensor._format().has_byte_scales and not tensor._owner()._has(axis):
            raise ValueError(f"tensors[{index}] has no {DIRECTIONS[axis]} data")
    set_swizzled(tensors, True)


multi_tensor_swizzle_scales_for_gemm_unchecked_ = multi_tensor_swizzle_scales_for_gemm_
