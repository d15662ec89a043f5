"""The three GEMMs of a Linear, on plain matrices: X is `[M, K]`, W `[N, K]` and dY `[M, N]`.

Y = X W^T reduces over K, dX = dY W over N, and dW = dY^T X over M. Blocks must run along the
reduced axis, so each operand is cast twice: rowwise, and as its transpose.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ..gemm.product import multiply
from ..tensor import QuantizedTensor
from .casts import Casts, Split, cast
from .delayed import Scaling
from .recipes import Recipe

_INPUT, _WEIGHT, _GRADIENT = range(3)


class Setting(NamedTuple):
    """All that a call needs besides its operands."""

    recipe: Recipe
    scaling: Scaling | None = None
    #: Of the weight.
    split: Split | None = None
    cached: Casts | None = None
    #: Whether backward casts the weight anew, and so no copy of it waits for that.
    recasts: bool = False

    def cast(self, operand: int, matrix: torch.Tensor, rowwise: bool, transposed: bool) -> Casts:
        recipe, split = self.recipe, self.split
        if split is not None and operand != _WEIGHT:
            # The weight's rows are the gradient's columns, and its columns the input's.
            is_divided = (split.axis == 0) == (operand == _GRADIENT)
            split = Split(1, split.group) if is_divided else None
        return cast(
            matrix,
            recipe.formats[operand],
            rowwise,
            transposed,
            split=split,
            scale=None if self.scaling is None else self.scaling.scales[operand],
            hadamard=recipe.hadamard and operand != _WEIGHT,
            stochastic=recipe.stochastic and operand == _GRADIENT,
        )

    def cast_weight(self, weight: torch.Tensor, rowwise: bool, transposed: bool) -> Casts:
        if self.cached is not None:
            return self.cached
        return self.cast(_WEIGHT, weight, rowwise, transposed)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    setting: Setting,
) -> torch.Tensor:
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch.is_grad_enabled():
        y: torch.Tensor = _Linear.apply(x, weight, bias, dtype, setting)  # type: ignore[no-untyped-call]
        return y
    inputs, weights = setting.cast(_INPUT, x, True, False), setting.cast_weight(weight, True, False)
    return _product(inputs.rowwise, weights.rowwise, dtype, bias)


def _product(
    a: QuantizedTensor | None,
    b: QuantizedTensor | None,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    assert a is not None and b is not None
    return multiply(a, b, bias, dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        setting: Setting,
    ) -> torch.Tensor:
        needs_dx, needs_dw = ctx.needs_input_grad[:2]
        inputs = setting.cast(_INPUT, x, True, needs_dw)
        weights = setting.cast_weight(weight, True, needs_dx and not setting.recasts)
        kept = inputs.transposed, weights.transposed
        # Tensors go through `save_for_backward`, where checkpointing and offloading find them.
        ctx.save_for_backward(
            weight if needs_dx and setting.recasts else None,
            inputs.seen,
            weights.seen,
            *(buffer for q in kept if q is not None for buffer in q._buffers),
        )
        ctx.kept = [None if q is None else (q._encoding, len(q._buffers)) for q in kept]
        ctx.setting = setting._replace(cached=None)
        ctx.dtypes = x.dtype, weight.dtype
        return _product(inputs.rowwise, weights.rowwise, dtype, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        setting: Setting = ctx.setting
        weight, seen_input, seen_weight, *buffers = ctx.saved_tensors
        kept: list[QuantizedTensor | None] = []
        for entry in ctx.kept:
            kept.append(entry and QuantizedTensor(entry[0], tuple(buffers[: entry[1]])))
            buffers = buffers[entry[1] :] if entry else buffers
        x_transposed, weight_transposed = kept

        dx = dw = db = None
        if needs_dx or needs_dw:
            gradients = setting.cast(_GRADIENT, dy, needs_dx, needs_dw)
            if weight is not None:
                weight_transposed = setting.cast_weight(weight, False, True).transposed
            if needs_dx:
                dx = _product(gradients.rowwise, weight_transposed, ctx.dtypes[0])
            if needs_dw:
                dw = _product(gradients.transposed, x_transposed, ctx.dtypes[1])
            # Forward changes no state, so a checkpoint's second forward repeats the first.
            if setting.scaling is not None and gradients.seen is not None:
                seen = seen_input, seen_weight, gradients.seen
                setting.scaling.update(seen, setting.recipe, setting.split and setting.split.group)
        if needs_db:
            db = dy.sum(0)
        return dx, dw, db, None, None
