"""The three GEMMs of a Linear, on plain matrices: X is `[M, K]`, W `[N, K]` and dY `[M, N]`.

Y = X W^T reduces over K, dX = dY W over N, and dW = dY^T X over M. Blocks must run along the
reduced axis, so each operand is cast twice: rowwise, and as its transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ...jobs.casts import Function, FunctionName, Inputs
from ...ops.casts.fused import TensorOutputs
from ...ops.gemm.product import multiply
from ...tensor import Encoding, QuantizedTensor
from ..delayed import Scaling
from ..recipes import Recipe
from .casts import Casts, HeldInputs, Split, cast, cast_fused, evaluate

_INPUT, _WEIGHT, _GRADIENT = range(3)

Saved = list[torch.Tensor | None]


class Setting(NamedTuple):
    """All that a call needs besides its operands."""

    recipe: Recipe
    #: With delayed scaling: the state that backward updates, and the scales of this forward.
    scaling: Scaling | None = None
    scales: torch.Tensor | None = None
    #: Of the weight.
    split: Split | None = None
    cached: Casts | None = None
    #: Whether backward casts the weight anew, and so no copy of it waits for that.
    recasts: bool = False

    @property
    def weight_scale(self) -> torch.Tensor | None:
        return None if self.scales is None else self.scales[_WEIGHT]

    def _options(self, operand: int) -> dict[str, Any]:
        recipe, split = self.recipe, self.split
        if split is not None and operand != _WEIGHT:
            # The weight's rows are the gradient's columns, and its columns the input's.
            is_divided = (split.axis == 0) == (operand == _GRADIENT)
            split = Split(1, split.group) if is_divided else None
        return {
            "split": split,
            "scale": None if self.scales is None else self.scales[operand],
            "hadamard": recipe.hadamard and operand != _WEIGHT,
            "stochastic": recipe.stochastic and operand == _GRADIENT,
        }

    def cast(self, operand: int, matrix: torch.Tensor, rowwise: bool, transposed: bool) -> Casts:
        format = self.recipe.formats[operand]
        return cast(matrix, format, rowwise, transposed, **self._options(operand))

    def cast_input(
        self, function: Function, held: HeldInputs, transposed: bool
    ) -> tuple[Casts, TensorOutputs]:
        """Of an input that is a function's values."""
        options = self._options(_INPUT)
        return cast_fused(function, held, self.recipe.input, True, transposed, **options)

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
        y: torch.Tensor = _Linear.apply(x, weight, bias, dtype, setting)
        return y
    inputs, weights = setting.cast(_INPUT, x, True, False), setting.cast_weight(weight, True, False)
    return _product(
        inputs.rowwise, weights.rowwise, dtype, None if bias is None else bias.to(dtype)
    )


def _product(
    a: QuantizedTensor | None,
    b: QuantizedTensor | None,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    assert a is not None and b is not None
    return multiply(a, b, bias, dtype)


class Needs(NamedTuple):
    """The gradients that are wanted."""

    dx: bool
    dw: bool
    db: bool


class Memo(NamedTuple):
    """What `forward` leaves for `backward`, besides tensors."""

    setting: Setting
    needs: Needs
    #: Of the three gradients.
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]
    #: The encoding and the number of buffers of X's transpose, and of W's.
    kept: list[tuple[Encoding, int] | None]


def forward(
    inputs: Casts,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    setting: Setting,
    needs: Needs,
) -> tuple[torch.Tensor, Memo, Saved]:
    """Y, and tensors for `save_for_backward`, where checkpointing and offloading find them."""
    assert inputs.rowwise is not None
    weights = setting.cast_weight(weight, True, needs.dx and not setting.recasts)
    kept = inputs.transposed, weights.transposed if needs.dx else None
    saved = [
        weight if needs.dx and setting.recasts else None,
        inputs.seen,
        weights.seen,
        *(buffer for q in kept if q is not None for buffer in q._buffers),
    ]
    if setting.cached is not None or setting.scaling is not None:
        # Backward takes the newest scales, whether or not this forward is a recomputation.
        newest = None if setting.scaling is None else setting.scaling.scales
        setting = setting._replace(cached=None, scales=newest)
    memo = Memo(
        setting,
        needs,
        (inputs.rowwise.dtype, weight.dtype, dtype if bias is None else bias.dtype),
        [None if q is None else (q._encoding, len(q._buffers)) for q in kept],
    )
    if bias is not None and bias.dtype != dtype:
        bias = bias.to(dtype)
    return _product(inputs.rowwise, weights.rowwise, dtype, bias), memo, saved


def backward(
    memo: Memo, saved: Sequence[Any], function: FunctionName, held: HeldInputs
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """dX, dW and the bias's gradient. dY is a function of the `held` inputs."""
    setting, needs = memo.setting, memo.needs
    described = Function(function, sums=needs.db)
    if not (needs.dx or needs.dw):  # then there is no cast
        db = held.pop().x.sum(0) if function == "identity" else evaluate(described, held).sums
        return None, None, None if db is None else db.to(memo.dtypes[2])

    dx = dw = db = None
    if function == "identity" and not needs.db:
        gradients = setting.cast(_GRADIENT, held.pop().x, needs.dx, needs.dw)
    else:
        format, options = setting.recipe.gradient, setting._options(_GRADIENT)
        gradients, outputs = cast_fused(described, held, format, needs.dx, needs.dw, **options)
        db = None if outputs.sums is None else outputs.sums.to(memo.dtypes[2])

    weight, seen_input, seen_weight, *buffers = saved
    kept: list[QuantizedTensor | None] = []
    for entry in memo.kept:
        kept.append(QuantizedTensor(entry[0], tuple(buffers[: entry[1]])) if entry else None)
        buffers = buffers[entry[1] :] if entry else buffers
    x_transposed, weight_transposed = kept
    if weight is not None:
        weight_transposed = setting.cast_weight(weight, False, True).transposed
    if needs.dx:
        dx = _product(gradients.rowwise, weight_transposed, memo.dtypes[0])
    if needs.dw:
        dw = _product(gradients.transposed, x_transposed, memo.dtypes[1])
    if setting.scaling is not None and gradients.seen is not None:
        seen = seen_input, seen_weight, gradients.seen
        setting.scaling.update(seen, setting.recipe, setting.split and setting.split.group)
    return dx, dw, db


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
        needs = Needs(*ctx.needs_input_grad[:3])
        inputs = setting.cast(_INPUT, x, True, needs.dw)
        y, ctx.memo, saved = forward(inputs, weight, bias, dtype, setting, needs)
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *backward(ctx.memo, ctx.saved_tensors, "identity", [Inputs(dy)]), None, None
