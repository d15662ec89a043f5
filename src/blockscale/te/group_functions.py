"""The functions of `transformer_engine_torch` on groups of rows, whose sizes stay on the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..checks import check_flag, check_group_sizes, check_input, check_list_like
from ..layouts import DIRECTIONS, group_edges, matrix_shape
from .buffers import COLUMNWISE, ROWWISE
from .casting import Quantizer
from .dtypes import DType, refuse
from .functions import check_skippable, check_type, output_dtype
from .group_layouts import GroupLayout
from .grouped import BUFFERS, NAMES, GroupedTensor, check_rows
from .multi_tensor import multi_tensor_compute_scale_and_scale_inv
from .quantizers import Float8Quantizer, MXFP8Quantizer, NVFP4Quantizer, reduce_over_ranks

__all__ = [
    "bgrad_group_quantize",
    "group_dequantize",
    "group_quantize",
    "group_requantize_inplace",
    "grouped_swizzle_for_gemm",
    "splits_to_offsets_multi",
]


def _sizes(count: int, first_dims: Tensor | None, rows: int, device: torch.device) -> Tensor:
    """As a cast takes them, in int64."""
    if first_dims is None:
        if count < 1 or rows % count:
            raise ValueError(f"without first_dims, {rows} rows must fill {count} equal groups")
        return torch.full((count,), rows // count, device=device)
    check_group_sizes(first_dims, device, rows)
    if first_dims.shape != (count,) or not count:
        raise ValueError(f"first_dims must have shape ({count},), got {tuple(first_dims.shape)}")
    return group_edges(first_dims, rows).diff()


def _check_quantizer(quantizer: Any, shape: tuple[int, int], last_dims: Tensor | None) -> None:
    check_type("quantizer", quantizer, Quantizer)
    format = quantizer._format()
    is_square_fp4 = format.has_tensor_scale and format.block_lines > 1
    for option, is_used in {
        "last_dims": last_dims is not None,
        "delayed scaling": isinstance(quantizer, Float8Quantizer),
        "row_scaled_nvfp4": format.has_line_scales,
        "amax_epsilon with blocks": getattr(quantizer, "amax_epsilon", 0) and format.block_length,
        "partial 2D blocks of columnwise NVFP4": (
            is_square_fp4 and quantizer.columnwise_usage and shape[1] % format.block_lines
        ),
    }.items():
        if is_used:
            raise refuse(f"{option} in a function on groups")
    if isinstance(quantizer, NVFP4Quantizer):
        quantizer._check_transform()
    check_rows(quantizer, shape[:1])


def _maxima(quantizer: Any, found: Tensor, sizes: Tensor, axis: int) -> Tensor:
    if getattr(quantizer, "with_amax_reduction", False):
        reduce_over_ranks(found, quantizer.amax_reduction_group)
    if axis == COLUMNWISE and (format := quantizer._format()).has_tensor_scale:
        # The host cannot refuse such sizes, so no group may decode to numbers.
        found = found.masked_fill((sizes % format.block_length).any(), math.nan)
    return found


def _encoding_scales(quantizer: Any, amax: Tensor) -> Tensor:
    scale, inverse = torch.empty_like(amax), torch.empty_like(amax)
    rule = quantizer._format().element.max, quantizer.force_pow_2_scales, quantizer.amax_epsilon
    multi_tensor_compute_scale_and_scale_inv(0, None, [[amax], [scale], [inverse]], *rule)
    return scale


def _cast(x: Tensor, sizes: Tensor, quantizer: Any, are_equal: bool) -> dict[str, Tensor]:
    """The buffers of a `GroupedTensor`, by name."""
    format, buffers = quantizer._format(), {}
    shape, count = matrix_shape(x.shape), len(sizes)
    rounding = "stochastic" if getattr(quantizer, "stochastic_rounding", False) else "nearest"
    for axis in quantizer._axes():
        layout, names = GroupLayout(quantizer, shape, sizes, axis), NAMES[axis]
        source, amax = layout.source(x), None
        if format.has_tensor_scale:
            amax = buffers[names.amax] = _maxima(quantizer, layout.maxima(source), sizes, axis)
        elif format.is_one_block:
            if "amax" not in buffers:
                buffers["amax"] = _maxima(quantizer, layout.maxima(source), sizes, axis)
                buffers["scale"] = _encoding_scales(quantizer, buffers["amax"])
            amax = buffers["amax"].clamp(min=quantizer.amax_epsilon)
        codes, scales = layout.cast(
            source, quantizer._swizzles(format), amax=amax, rounding=rounding
        )
        if are_equal:  # otherwise there is room for any sizes
            padded, _ = quantizer._STORAGE._scale_shapes(
                format, (shape[0] // count, shape[1]), axis
            )
            scales = scales[: count * math.prod(padded)]
        buffers[names.data], buffers[names.scales] = codes, scales
    if format.is_one_block and len(quantizer._axes()) == 2:
        buffers["columnwise_scale_inv"] = buffers["scale_inv"]
    return buffers


def _reading(tensor: GroupedTensor) -> dict[str, Any]:
    """All that tells how its buffers are read."""
    quantizer, buffers = tensor.quantizer, [getattr(tensor, name) for name in BUFFERS]
    return {
        "format": quantizer and (quantizer._STORAGE, tensor._conforming(tensor._axes())._flags()),
        "shape": (tensor.logical_shape, tensor.num_tensors, tensor.all_same_shape()),
        "layout": tensor._with_gemm_swizzled_scales,
        "buffers": [b if b is None else (b.shape, b.dtype, b.device) for b in buffers],
    }


def _copy(new: GroupedTensor, output: GroupedTensor, skip: Tensor | None) -> None:
    wanted, found = _reading(new), _reading(output)
    if differing := [name for name in wanted if wanted[name] != found[name]]:
        raise ValueError(f"output must be the result of a like call, and differs in {differing[0]}")
    output._rejoin(range(output.num_tensors))
    for name in (*BUFFERS, "first_dims"):
        if (old := getattr(output, name)) is None:
            continue
        if skip is None:
            old.copy_(getattr(new, name))
        else:
            torch.where(skip.view(()) != 0, old, getattr(new, name), out=old)
    if not output.all_same_shape():
        output._replace(_offsets=new._offsets if skip is None else None, tensor_shapes=None)


def group_quantize(
    tensor: Tensor,
    quantizer: Any,
    num_tensors: int,
    first_dims: Tensor | None,
    last_dims: Tensor | None = None,
    tensor_offsets: Tensor | None = None,
    noop_flag: Tensor | None = None,
    output: GroupedTensor | None = None,
) -> GroupedTensor:
    """Cast each of `num_tensors` groups of the rows of `tensor` as if it stood alone.

    Args:
        first_dims: the rows of each group, on the device. Without it they are equal.
        last_dims: must be `None`.
        tensor_offsets: the sums of the groups' elements. The result keeps it, and nothing reads it.
        output: an earlier result to fill, unless `noop_flag` is set.
    """
    check_input(tensor, "tensor")
    shape = matrix_shape(tensor.shape)
    _check_quantizer(quantizer, shape, last_dims)
    sizes = _sizes(num_tensors, first_dims, shape[0], tensor.device)
    if first_dims is None:
        check_rows(quantizer, [shape[0] // num_tensors])
    elif sizes.is_cpu:
        check_rows(quantizer, sizes.tolist())
    check_skippable("noop_flag", noop_flag, output)
    if output is not None:
        check_type("output", output, GroupedTensor)
    if noop_flag is not None:
        check_flag("noop_flag", noop_flag, tensor.device)
    new = GroupedTensor(
        shape,
        tensor.dtype,
        num_tensors=num_tensors,
        quantizer=quantizer,
        first_dims=None if first_dims is None else sizes,
        tensor_offsets=tensor_offsets,
        with_gemm_swizzled_scales=quantizer._swizzles(quantizer._format()),
    )
    vars(new).update(_cast(tensor.detach().reshape(shape), sizes, quantizer, first_dims is None))
    if output is None:
        return new
    _copy(new, output, noop_flag)
    return output


def bgrad_group_quantize(
    tensor: Tensor,
    quantizer: Any,
    num_tensors: int,
    first_dims: Tensor | None,
    last_dims: Tensor | None = None,
    tensor_offsets: Tensor | None = None,
) -> tuple[GroupedTensor, Tensor]:
    """`group_quantize`, and the sums of each group's columns, which are added in fp32."""
    cast = group_quantize(tensor, quantizer, num_tensors, first_dims, last_dims, tensor_offsets)
    rows, columns = cast.logical_shape
    if not tensor.numel():
        return cast, tensor.new_zeros(num_tensors, columns)
    edges = group_edges(_sizes(num_tensors, first_dims, rows, tensor.device), rows)
    values = tensor.detach().reshape(rows, columns).float()
    sums = torch.segment_reduce(values, "sum", offsets=edges, unsafe=True, initial=0)
    return cast, sums.to(tensor.dtype)


def _layout_of(tensor: GroupedTensor, axis: int) -> GroupLayout:
    quantizer, (rows, columns) = tensor._conforming([axis]), tensor.logical_shape
    if tensor.last_dims is not None or quantizer._format().has_line_scales:
        raise refuse("last_dims and row_scaled_nvfp4 in a function on groups")
    check_rows(quantizer, [rows, *(shape[0] for shape in tensor.tensor_shapes or ())])
    device = getattr(tensor, NAMES[axis].data).device
    sizes = _sizes(tensor.num_tensors, tensor.first_dims, rows, device)
    return GroupLayout(quantizer, (rows, columns), sizes, axis)


def _check_cast(name: str, tensor: GroupedTensor) -> None:
    check_type(name, tensor, GroupedTensor)
    if tensor.quantizer is None or not tensor._axes():
        raise ValueError(f"{name} must hold quantized data, got {tensor}")


def group_dequantize(input: GroupedTensor, otype: DType) -> GroupedTensor:
    """The same groups with plain values, from the rowwise direction if there is one."""
    _check_cast("input", input)
    axis, dtype = input._axes()[0], output_dtype(otype)
    codes, scales, amax = (getattr(input, name) for name in NAMES[axis])
    layout = _layout_of(input, axis)
    values = layout.decode(codes, scales, amax, input._with_gemm_swizzled_scales, dtype)
    return GroupedTensor(
        input.logical_shape,
        dtype,
        num_tensors=input.num_tensors,
        data=values.reshape(-1),
        first_dims=input.first_dims,
        tensor_offsets=input._offsets,
    )


def grouped_swizzle_for_gemm(tensor: GroupedTensor, rowwise: bool, columnwise: bool) -> None:
    """Replace the scales by swizzled ones, if the format has that layout. `tensor` must have the
    directions that are named. Its other one is swizzled too, since one flag tells both layouts."""
    _check_cast("tensor", tensor)
    for axis, is_named in (ROWWISE, rowwise), (COLUMNWISE, columnwise):
        if is_named and axis not in tensor._axes():
            raise ValueError(f"tensor has no {DIRECTIONS[axis]} data")
    assert tensor.quantizer is not None
    has_layout = tensor.quantizer._format().has_byte_scales
    if tensor._with_gemm_swizzled_scales or not has_layout or not (rowwise or columnwise):
        return
    swizzled = {
        NAMES[axis].scales: _layout_of(tensor, axis).swizzle(getattr(tensor, NAMES[axis].scales))
        for axis in tensor._axes()
    }
    tensor._replace(**swizzled, _with_gemm_swizzled_scales=True)


def group_requantize_inplace(
    tensor: GroupedTensor,
    quantizer: Any,
    num_tensors: int,
    first_dims: Tensor | None,
    otype: DType,
    tensor_offsets: Tensor | None = None,
    return_dequantized: bool = False,
) -> Tensor | None:
    """Make rowwise MXFP8 groups ready for GEMMs: swizzle their scales and, if `quantizer` has
    columnwise usage, add the columnwise cast of their values in `otype`.

    The sizes are those that `tensor` holds, so `first_dims` and `tensor_offsets` are not read. With
    `return_dequantized` it returns the values.
    """
    _check_cast("tensor", tensor)
    check_type("quantizer", quantizer, MXFP8Quantizer)
    own: Any = tensor.quantizer
    if not isinstance(own, MXFP8Quantizer) or own.dtype != quantizer.dtype:
        raise RuntimeError(f"{tensor} must have the quantizer's format and dtype")
    if not tensor.has_data() or num_tensors != tensor.num_tensors:
        raise ValueError(f"{tensor} must have rowwise data in {num_tensors} groups")
    adds_columnwise = quantizer.columnwise_usage and not tensor.has_columnwise_data()
    values = None
    if adds_columnwise or return_dequantized:
        values = group_dequantize(tensor, otype).rowwise_data.view(tensor.logical_shape)
    grouped_swizzle_for_gemm(tensor, True, False)
    if adds_columnwise:
        assert values is not None
        second = quantizer.copy()
        second.rowwise_usage, second.optimize_for_gemm = False, True
        added = group_quantize(values, second, num_tensors, tensor.first_dims)
        tensor._replace(
            columnwise_data=added.columnwise_data, columnwise_scale_inv=added.columnwise_scale_inv
        )
    return values if return_dequantized else None


def splits_to_offsets_multi(
    split_sizes: Tensor,
    device: torch.device | str,
    *,
    strides: Sequence[int],
    include_leading_zero: Sequence[bool],
    dtypes: Sequence[torch.dtype],
    bulk_allocate: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """The sizes as int64 on `device`, and their running sums times each of `strides`.
    `bulk_allocate` has no effect."""
    check_type("split_sizes", split_sizes, Tensor)
    check_group_sizes(split_sizes, split_sizes.device, 0)
    check_list_like("include_leading_zero", include_leading_zero, "strides", strides)
    check_list_like("dtypes", dtypes, "strides", strides)
    sizes = split_sizes.to(device, torch.int64)
    edges = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    each = zip(strides, include_leading_zero, dtypes, strict=True)
    return sizes, [(edges[int(not zero) :] * stride).to(dtype) for stride, zero, dtype in each]
