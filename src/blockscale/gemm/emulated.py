"""The product in software: decode, multiply with fp32 accumulation, and scale.

A code times a block's one-byte or power-of-two scale has at most six significant bits, so bf16
holds it exactly. A scale of a whole row or tensor has 24, so it is applied to the result.
"""

from __future__ import annotations

import torch

from .. import multi_tensor
from ..formats import WHOLE, Format
from ..ops.dequantize import dequantize
from ..tensor import QuantizedTensor

#: cuBLAS splits the reduction of a smaller result to fill the GPU, and by default torch lets it add
#: the parts in bf16. This is two 128x128 tiles for each of an H100's processors.
_FILLS_A_GPU = 1 << 22


def multiply(
    a: QuantizedTensor, b: QuantizedTensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Of matrices that are not empty."""
    device = a.device
    fits_bf16 = _fits_bf16(a.format) and _fits_bf16(b.format)
    narrow = fits_bf16 and device.type == "cuda"
    (left, rows), (right, columns) = (_decode(q, narrow) for q in (a, b))
    shape, factors = (len(left), len(right)), [] if rows is None else [rows]
    if columns is not None:
        factors.append(columns.t())

    # Every product below has `out=`, which keeps autocast from lowering its precision.
    is_final = not factors and dtype == torch.bfloat16 and (bias is None or bias.dtype == dtype)
    if narrow and is_final and shape[0] * shape[1] >= _FILLS_A_GPU:
        out = left.new_empty(shape)
        if bias is None:
            return torch.mm(left, right.t(), out=out)
        return torch.addmm(bias, left, right.t(), out=out)

    product = left.new_empty(shape, dtype=torch.float32)
    if narrow:
        torch.mm(left, right.t(), torch.float32, out=product)
    elif fits_bf16 or _has_full_fp32(device):
        torch.mm(left, right.t(), out=product)
    else:
        product.copy_(left.double() @ right.double().t())
    return _finish(product, factors, bias, dtype)


def _fits_bf16(format: Format) -> bool:
    return format.block_length == WHOLE or format.scale_rule != "exact"


def _has_full_fp32(device: torch.device) -> bool:
    """Whether the user has left fp32 GEMMs their precision, or let them round to TF32 or bf16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def _decode(q: QuantizedTensor, narrow: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values, and the scale of the tensor or of each row that is still to be applied.

    A Hadamard transform stays in them, since it cancels in the product.
    """
    buffers, outer = q._buffers, None
    if q.format.has_tensor_scale or q.format.block_length == WHOLE:
        outer = buffers[-1]
        buffers = (*buffers[:-1], torch.ones_like(outer))
    inner = QuantizedTensor(q._encoding._replace(hadamard=False), buffers)
    return dequantize(inner, torch.bfloat16 if narrow else torch.float32), outer


def _finish(
    product: torch.Tensor,
    factors: list[torch.Tensor],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`product` times the factors plus the bias, rounded once, in as few passes as torch allows."""
    if len(factors) == 2:
        first, second = factors
        if 1 in (first.numel(), second.numel()):
            factors = [first * second]
        else:
            product, factors = product.mul_(first), [second]
    out = product if dtype == product.dtype else torch.empty_like(product, dtype=dtype)
    if not factors:
        return out.copy_(product) if bias is None else torch.add(product, bias, out=out)
    if bias is not None:
        return torch.addcmul(bias, product, factors[0], out=out)
    if factors[0].numel() == 1 and product.numel() >= _FILLS_A_GPU:
        # torch's kernel for a broadcast operand and two dtypes does not run at memory speed.
        return multi_tensor.scale([product], factors[0], out=[out])[0]
    return torch.mul(product, factors[0], out=out)
