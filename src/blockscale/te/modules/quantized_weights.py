"""Weights that exist only as casts: how they are made, and how a step reads their bytes."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...formats import Format
from ...jobs.gemm import Buffers
from ...nn.step.casts import Casts
from ...ops.casts.requests import gemm_layout
from ...tensor import Encoding, QuantizedTensor
from .. import quantizers
from ..buffers import COLUMNWISE, ROWWISE, QuantizedTensorStorage
from ..casting import Quantizer
from ..dtypes import DType
from ..views import QuantizedView


def quantizer_of(format: Format, columnwise: bool) -> Quantizer:
    """Under delayed scaling too, a scale comes from the values, so that no weight is clipped."""
    e4m3, is_square = DType.kFloat8E4M3, format.block_lines > 1
    options: dict[str, Any] = {"rowwise": True, "columnwise": columnwise}
    if format.has_tensor_scale:
        return quantizers.NVFP4Quantizer(
            with_2d_quantization=is_square,
            nvfp4_use_4over6=format.is_four_over_six,
            nvfp4_e4m3_max=int(format.tensor_range / format.element.max),
            nvfp4_4over6_err_mode="MSE" if format.squares_errors else "MAE",
            **options,
        )
    if format.has_byte_scales:
        return quantizers.MXFP8Quantizer(e4m3, with_2d_quantization=is_square, **options)
    options["force_pow_2_scales"] = format.scale_rule == "pow2"
    if format.is_one_block:
        return quantizers.Float8CurrentScalingQuantizer(e4m3, None, **options)
    return quantizers.Float8BlockQuantizer(e4m3, block_scaling_dim=1 + is_square, **options)


class _InitialValues:
    def __init__(self, values: Tensor) -> None:
        self.values: Tensor | None = values

    def get(self) -> Tensor | None:
        return self.values

    def clear(self) -> None:
        self.values = None


def quantized_parameter(values: Tensor, format: Format, keeps_values: bool) -> torch.nn.Parameter:
    cast = quantizer_of(format, torch.is_grad_enabled())(values.detach())
    parameter = torch.nn.Parameter(cast, values.requires_grad)
    if keeps_values:
        kept = _InitialValues(values.detach().to("cpu", copy=True))
        vars(parameter).update(
            get_high_precision_init_val=kept.get, clear_high_precision_init_val=kept.clear
        )
    return parameter


def decoded(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedView) else tensor


def checked_storage(weight: QuantizedView, format: Format) -> QuantizedTensorStorage:
    storage = weight._as_storage()
    held = weight._whole._format()
    # A byte scale is repeated for each row of its block, so there the rows make no difference.
    facts = [
        (one.element, one.scale_dtype, one.block_length if one.has_byte_scales else one.block)
        for one in (held, format)
    ]
    if storage is None or storage._with_rht or held.has_line_scales or facts[0] != facts[1]:
        raise RuntimeError(
            f"Recipe mismatch for a weight that is held as {held.name}: autocast's recipe needs "
            f"{format.name}; give quantized_model_init and autocast the same recipe"
        )
    return storage


def casts_of(weight: QuantizedView, format: Format, transposed: bool, is_delayed: bool) -> Casts:
    """Views of the weight's buffers, or copies where a GEMM needs another order."""
    storage, columns = checked_storage(weight, format), ()
    storage.update_usage(rowwise_usage=True, columnwise_usage=transposed or None)
    rows = _for_gemm(storage._view_to_decode(ROWWISE), format)
    if transposed:
        columns = _for_gemm(storage._view_to_decode(COLUMNWISE), format)  # type: ignore[assignment]
    # A maximum of zero leaves the weight's history as it is.
    seen = torch.zeros((), dtype=torch.float32, device=weight.device) if is_delayed else None
    return Casts(rows, columns, seen)


def _for_gemm(q: QuantizedTensor, format: Format) -> Buffers:
    if q.direction == "columnwise":
        q = ops.unswizzle(q)
        data, scales = (buffer.T.contiguous() for buffer in q._buffers)
        q = QuantizedTensor.from_buffers(data, scales, q.format, shape=q.shape[::-1])
    q = ops.swizzle(q) if format.has_byte_scales else q
    specs = Encoding.of(q.shape, format, 1, gemm_layout(format), torch.float32).specs(q.shape)
    return [
        buffer
        if (buffer.shape, buffer.stride()) == (spec.shape, spec.strides)
        else buffer.new_empty_strided(spec.shape, spec.strides).copy_(buffer.reshape(spec.shape))
        for buffer, spec in zip(q._buffers, specs.values(), strict=True)
    ]
