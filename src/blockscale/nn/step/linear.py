"""The three GEMMs of a Linear, on plain matrices: X is `[M, K]`, W `[N, K]` and dY `[M, N]`.

Y = X W^T reduces over K, dX = dY W over N, and dW = dY^T X over M. Blocks must run along the
reduced axis, so each operand is cast twice: rowwise, and as its transpose.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ...distributed.maxima import Split
from ...jobs.casts import Function, FunctionName, Inputs
from ...ops.casts.options import Rounding
from ...ops.gemm.product import multiply
from ...ops.planning import exported
from ...tensor import Encoding, QuantizedTensor
from ..delayed import Scaling
from ..recipes import Recipe
from .casts import Casts, HeldInputs, Operand, cast, cast_fused, evaluate

#: The operands, in the order of `Recipe.formats` and of the rows of a `Scaling`.
INPUT, WEIGHT, GRADIENT = range(3)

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

    def operand(self, which: int) -> Operand:
        recipe, split = self.recipe, self.split
        if split is not None and which != WEIGHT:
            # The weight's rows are the gradient's columns, and its columns the input's.
            is_divided = (split.axis == 0) == (which == GRADIENT)
            split = Split(1, split.group) if is_divided else None
        scale = None if self.scales is None else self.scales[which]
        rounding: Rounding = "stochastic" if recipe.stochastic and which == GRADIENT else "nearest"
        hadamard = recipe.hadamard and which != WEIGHT
        return Operand(recipe.formats[which], split, scale, hadamard, rounding)

    def cast_weight(self, weight: torch.Tensor, rowwise: bool, transposed: bool) -> Casts:
        if self.cached is not None:
            return self.cached
        return cast(weight, self.operand(WEIGHT), rowwise, transposed)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    setting: Setting,
) -> torch.Tensor:
    trains = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if trains and torch.is_grad_enabled():
        return exported.apply(_Linear, x, weight, bias, dtype, setting)
    a = cast(x, setting.operand(INPUT), True, False).rowwise
    b = setting.cast_weight(weight, True, False).rowwise
    return _product(a, b, dtype, None if bias is None else bias.to(dtype))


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
    dx_dtype: torch.dtype
    dw_dtype: torch.dtype
    db_dtype: torch.dtype
    #: Of the saved transposes of X and of W, whose buffers are the last of the saved tensors.
    x_encoding: Encoding | None
    weight_encoding: Encoding | None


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
    saved = [weight if needs.dx and setting.recasts else None, inputs.seen, weights.seen]
    encodings = []
    for q in inputs.transposed, weights.transposed if needs.dx else None:
        encodings.append(None if q is None else q._encoding)
        saved += () if q is None else q._buffers
    if setting.cached is not None or setting.scaling is not None:
        # Backward takes the newest scales, whether or not this forward is a recomputation.
        newest = None if setting.scaling is None else setting.scaling.scales
        setting = setting._replace(cached=None, scales=newest)
    db_dtype = dtype if bias is None else bias.dtype
    memo = Memo(setting, needs, inputs.rowwise.dtype, weight.dtype, db_dtype, *encodings)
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
        return None, None, None if db is None else db.to(memo.db_dtype)

    dx = dw = db = None
    operand = setting.operand(GRADIENT)
    if function == "identity" and not needs.db:
        gradients = cast(held.pop().x, operand, needs.dx, needs.dw)
    else:
        gradients, outputs = cast_fused(described, held, operand, needs.dx, needs.dw)
        db = None if outputs.sums is None else outputs.sums.to(memo.db_dtype)

    weight, seen_input, seen_weight, *buffers = saved
    x_transposed = weight_transposed = None
    if memo.x_encoding is not None:
        count = len(memo.x_encoding.buffer_names)
        x_transposed = QuantizedTensor(memo.x_encoding, tuple(buffers[:count]))
        buffers = buffers[count:]
    if memo.weight_encoding is not None:
        weight_transposed = QuantizedTensor(memo.weight_encoding, tuple(buffers))
    if weight is not None:
        weight_transposed = setting.cast_weight(weight, False, True).transposed
    if needs.dx:
        dx = _product(gradients.rowwise, weight_transposed, memo.dx_dtype)
    if needs.dw:
        dw = _product(gradients.transposed, x_transposed, memo.dw_dtype)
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
        inputs = cast(x, setting.operand(INPUT), True, needs.dw)
        y, ctx.memo, saved = forward(inputs, weight, bias, dtype, setting, needs)
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *backward(ctx.memo, ctx.saved_tensors, "identity", [Inputs(dy)]), None, None
