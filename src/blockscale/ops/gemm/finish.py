"""Turns a GEMM's result into the product: the scales that it left out, the bias and the dtype."""

from __future__ import annotations

import torch

from ... import multi_tensor

#: The elements of two 128x128 tiles for each of an H100's processors.
FILLS_A_GPU = 1 << 22


def finish(
    product: torch.Tensor,
    factors: list[torch.Tensor],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`product` times the factors plus the bias, rounded once, in as few passes as torch allows.

    It may overwrite `product`.
    """
    out = product if product.dtype == dtype else torch.empty_like(product, dtype=dtype)
    if len(factors) == 2:
        first, second = factors
        if 1 in (first.numel(), second.numel()):
            factors = [first * second]
        else:
            product, factors = product.mul_(first), [second]
    if not factors:
        return out.copy_(product) if bias is None else torch.add(product, bias, out=out)
    if bias is not None:
        return torch.addcmul(bias, product, factors[0], out=out)
    if factors[0].numel() == 1 and product.numel() >= FILLS_A_GPU:
        # torch's kernel for a broadcast operand and two dtypes does not run at memory speed.
        return multi_tensor.scale([product], factors[0], out=[out])[0]
    return torch.mul(product, factors[0], out=out)
