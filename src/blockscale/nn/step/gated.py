"""The passes of a `GatedMLP` on plain matrices: N = norm(X), H = N Wu^T, A = act(H), Y = A Wd^T.

They are one autograd node, because H's gradient goes from its fused cast to the GEMMs without
being a tensor. N and A are kept only as quantized transposes.
"""

from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from ...jobs.casts import Function, FunctionName, Inputs
from ...ops.planning import exported
from ...torch_private import rms_norm_backward
from . import linear
from .casts import HeldInputs, cast_fused
from .linear import INPUT, Memo, Needs, Saved, Setting


class Options(NamedTuple):
    """All that a call needs besides its operands."""

    gate_up: Setting
    down: Setting
    activation: FunctionName
    eps: float
    #: Of H and Y.
    dtype: torch.dtype
    #: How many of X's last rows are zeros that were added to it.
    padding: int


class Operands(NamedTuple):
    x: torch.Tensor
    norm_weight: torch.Tensor | None
    gate_up_weight: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_weight: torch.Tensor
    down_bias: torch.Tensor | None


def gated_mlp(operands: Operands, options: Options) -> torch.Tensor:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        return exported.apply(_GatedMLP, *operands, options)
    return _forward(operands, options, (False,) * len(operands))[0]


def _halves(hidden: torch.Tensor, grad: torch.Tensor | None = None) -> HeldInputs:
    width = hidden.shape[1] // 2
    return [Inputs(hidden[:, :width], hidden[:, width:], grad)]


def _forward(
    operands: Operands, options: Options, wanted: tuple[bool, ...]
) -> tuple[torch.Tensor, tuple[Memo, Memo], tuple[Saved, Saved, Saved]]:
    """Y, each Linear's memo, and the saved tensors: of the norm and gate, and of each Linear."""
    x, norm_weight, up_weight, up_bias, down_weight, down_bias = operands
    needs_dx, needs_norm_dw, up_dw, up_db, down_dw, down_db = wanted
    up_needs = Needs(needs_dx or needs_norm_dw, up_dw, up_db)
    down_needs = Needs(up_needs.dx or up_dw or up_db, down_dw, down_db)

    norm = Function("rms_norm", options.eps, statistics=up_needs.dx)
    inputs = [Inputs(x, weight=norm_weight)]
    casts, outputs = cast_fused(norm, inputs, options.gate_up.operand(INPUT), True, up_needs.dw)
    hidden, up_memo, up_saved = linear.forward(
        casts, up_weight, up_bias, options.dtype, options.gate_up, up_needs
    )
    if up_bias is not None and options.padding:
        # The bias made the padding other than zero, and the Hadamard transform mixes rows.
        hidden[hidden.shape[0] - options.padding :] = 0
    saved: Saved = [x, norm_weight, outputs.rstd] if up_needs.dx else [None, None, None]
    saved.append(hidden if down_needs.dx else None)

    inputs = _halves(hidden)
    del casts, hidden
    activation = Function(options.activation)
    casts, _ = cast_fused(activation, inputs, options.down.operand(INPUT), True, down_needs.dw)
    y, down_memo, down_saved = linear.forward(
        casts, down_weight, down_bias, options.dtype, options.down, down_needs
    )
    return y, (up_memo, down_memo), (saved, up_saved, down_saved)


class _GatedMLP(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        norm_weight: torch.Tensor | None,
        gate_up_weight: torch.Tensor,
        gate_up_bias: torch.Tensor | None,
        down_weight: torch.Tensor,
        down_bias: torch.Tensor | None,
        options: Options,
    ) -> torch.Tensor:
        operands = Operands(x, norm_weight, gate_up_weight, gate_up_bias, down_weight, down_bias)
        wanted = tuple(ctx.needs_input_grad[:6])
        y, ctx.memos, (saved, up_saved, down_saved) = _forward(operands, options, wanted)
        ctx.save_for_backward(*saved, *up_saved, *down_saved)
        ctx.activation, ctx.up_count, ctx.of_norm = options.activation, len(up_saved), wanted[:2]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        up_memo, down_memo = ctx.memos
        x, norm_weight, rstd, hidden, *others = ctx.saved_tensors
        up_saved, down_saved = others[: ctx.up_count], others[ctx.up_count :]
        # Autograd would hold the saved tensors to the end. Cleared, each is freed by its `del`
        # below (unless the graph is retained), which keeps the peak under that of separate layers.
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()

        grad, *of_down = linear.backward(down_memo, down_saved, "identity", [Inputs(dy)])
        if grad is None:
            return None, None, None, None, *of_down, None
        inputs = _halves(hidden, grad)
        del others, down_saved, hidden, grad
        grad, *of_up = linear.backward(up_memo, up_saved, ctx.activation, inputs)
        if grad is None:
            return None, None, *of_up, *of_down, None
        del up_saved
        return *_norm_backward(grad, x, norm_weight, rstd, *ctx.of_norm), *of_up, *of_down, None


def _norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    rstd: torch.Tensor,
    needs_dx: bool,
    needs_dw: bool,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The gradients of x and of the weight. Autograd gives the latter its own dtype."""
    rstd = rstd.unsqueeze(1)
    # torch has this kernel for no CPU, and a compiler makes its own of the formula below.
    if x.is_cuda and not torch.compiler.is_compiling():
        weight = None if weight is None else weight.to(x.dtype)  # it takes one dtype
        return rms_norm_backward(grad, x, x.shape[1:], rstd, weight, [needs_dx, needs_dw])
    unit, grad = x * rstd, grad.float()
    dw = (grad * unit).sum(0).to(weight.dtype) if needs_dw and weight is not None else None
    if not needs_dx:
        return None, dw
    grad = grad if weight is None else grad * weight
    return ((grad - unit * (grad * unit).mean(1, keepdim=True)) * rstd).to(x.dtype), dw
