"""The product in software: decode, multiply with fp32 accumulation, and scale.

A code times a block's one-byte or power-of-two scale has at most six significant bits, so bf16
holds it exactly. A scale of a whole row or tensor has 24, so it is applied to the result. For a
block's fp32 scale, see `block_scales.py`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ...formats import WHOLE, Format
from ...memory import allocator
from ...tensor import QuantizedTensor
from ..casts.dequantize import plan_decode
from ..planning import backends
from . import block_scales
from .block_scales import has_fp32_blocks
from .finish import FILLS_A_GPU, finish
from .paths import Product


def plan(
    a: QuantizedTensor, b: QuantizedTensor, bias_dtype: torch.dtype | None, dtype: torch.dtype
) -> Product:
    """For matrices like these, which are not empty."""
    device = a.device
    in_blocks = has_fp32_blocks(a.format) or has_fp32_blocks(b.format)
    is_coarse = in_blocks and device.type != "meta" and backends.choose(device).name == "triton"
    fits_bf16 = is_coarse or not in_blocks
    narrow = fits_bf16 and device.type == "cuda"
    decoded = torch.bfloat16 if narrow else torch.float32
    decode_a, decode_b = _decoder(a, decoded, is_coarse), _decoder(b, decoded, is_coarse)
    scales_rows, scales_columns = _has_outer_scale(a.format), _has_outer_scale(b.format)
    is_by_column = b.format.is_one_block_a_line
    rows, columns = len(a._raw_data), len(b._raw_data)
    is_final = not (scales_rows or scales_columns) and bias_dtype in (None, dtype)
    # cuBLAS splits the reduction of a smaller result to fill the GPU, and by default torch lets it
    # add the parts in bf16.
    is_direct = narrow and is_final and dtype == torch.bfloat16 and rows * columns >= FILLS_A_GPU
    written = dtype if is_direct else torch.float32
    new_product = allocator((rows, columns), (columns, 1), written, device)
    has_bias = is_direct and bias_dtype is not None
    complete = block_scales.plan(a, b, decoded, written, has_bias) if is_coarse else None
    tries_torch = not is_coarse or block_scales.expects_powers_of_two(a.format, b.format)

    def gemm(
        left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        # Every product below has `out=`, which keeps autocast from lowering its precision.
        if bias is not None:
            torch.addmm(bias, left, right, out=out)
        elif written != decoded:
            torch.mm(left, right, written, out=out)
        elif fits_bf16 or _has_full_fp32(device):
            torch.mm(left, right, out=out)
        else:
            out.copy_(left.double() @ right.double())

    def multiply(a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
        left, right, product = decode_a(a), decode_b(b), new_product()
        fused_bias = bias if is_direct else None
        if tries_torch:
            gemm(left, right.t(), fused_bias, product)
        if complete is not None:
            complete((a, b), (left, right), fused_bias, product)
        if is_direct:
            return product
        factors = [a._buffers[-1]] if scales_rows else []
        if scales_columns:
            factors.append(b._buffers[-1].t() if is_by_column else b._buffers[-1])
        return finish(product, factors, bias, dtype)

    return multiply


def _has_full_fp32(device: torch.device) -> bool:
    """Whether the user has left fp32 GEMMs their precision, or let them round to TF32 or bf16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _has_outer_scale(format: Format) -> bool:
    """Whether the last buffer scales the tensor or each row, and so is applied to the result."""
    return format.has_tensor_scale or format.block_length == WHOLE


def _decoder(
    model: QuantizedTensor, dtype: torch.dtype, is_coarse: bool
) -> Callable[[QuantizedTensor], torch.Tensor]:
    """Gives the values of an operand like `model`, without any outer scale, and with only the
    leading bits of its blocks' fp32 scales if it `is_coarse`.

    A Hadamard transform stays in them, since it cancels in the product.
    """
    has_outer = _has_outer_scale(model.format)
    is_coarse = is_coarse and has_fp32_blocks(model.format)

    def inner(buffers: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if is_coarse:
            return buffers[0], block_scales.coarse(buffers[1])
        return (*buffers[:-1], torch.ones_like(buffers[-1])) if has_outer else buffers

    plain = QuantizedTensor(model._encoding._replace(hadamard=False), inner(model._buffers))
    decoding, new = plan_decode(plain, dtype, None)

    def decode(q: QuantizedTensor) -> torch.Tensor:
        values = new()
        decoding.run((*inner(q._buffers), values))
        return values

    return decode
