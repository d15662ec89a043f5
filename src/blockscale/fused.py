"""Activations, their gradients and norms, each cast in the pass that computes it.

Every function takes its inputs, a format, and then `quantize`'s options, with two more choices:

- `direction="both"` gives a pair, as `quantize_both` does, and by default swizzled scales.
- `transposed=True` gives the columnwise result as the rowwise cast of the transpose.

The values are rounded to the input's dtype before the cast, as they would be in two steps. With
any `return_...` option the result is a tuple: the cast, then what was asked for, in the order of
the signature. `return_output` asks for those values, and `return_bias_grad` for their fp32 column
sums. A norm's `weight` and `bias` may be `None`. Nothing here has a gradient: the layers of
`blockscale.nn` train.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from typing_extensions import Unpack

from .checks import check_input
from .formats import Format, Hadamard
from .jobs.casts import Function, FunctionName, Inputs, present
from .layouts import Layout, block_axes
from .ops.casts import fused, requests
from .ops.casts.fused import TensorInputs
from .ops.casts.options import OptionKeywords, Rounding, gather
from .ops.casts.requests import Request
from .tensor import QuantizedTensor

__all__ = [
    "bias_backward",
    "geglu",
    "geglu_backward",
    "gelu",
    "gelu_backward",
    "layer_norm",
    "rms_norm",
    "silu",
    "silu_backward",
    "swiglu",
    "swiglu_backward",
]

_Format = Format | str
_Approximate = Literal["none", "tanh"]
#: `up` or, where x holds both halves, already the format.
_Up = torch.Tensor | _Format


class CastKeywords(OptionKeywords, total=False):
    direction: Literal["rowwise", "columnwise", "both"]
    layout: Layout | None
    transposed: bool
    out: QuantizedTensor | Sequence[QuantizedTensor] | None


def silu(
    x: torch.Tensor, format: _Format, *, return_output: bool = False, **cast: Unpack[CastKeywords]
) -> Any:
    """The cast of `F.silu(x)`."""
    return _cast(Function("silu", values=return_output), Inputs(x), format, **cast)


def gelu(
    x: torch.Tensor,
    format: _Format,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of `F.gelu(x, approximate=approximate)`."""
    return _cast(Function(_gelu(approximate), values=return_output), Inputs(x), format, **cast)


def swiglu(
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    return_output: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of `F.silu(gate) * up`.

    `swiglu(x, format)` takes the halves of x's last axis, the gate first, and
    `swiglu(gate, up, format)` two tensors.
    """
    return _cast(Function("silu", values=return_output), *_gated(x, up, format), **cast)


def geglu(
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of `F.gelu(gate) * up`, whose inputs are as in `swiglu`."""
    return _cast(Function(_gelu(approximate), values=return_output), *_gated(x, up, format), **cast)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    format: _Format,
    *,
    eps: float = 1e-5,
    return_output: bool = False,
    return_stats: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of the RMS norm over x's last axis. Its statistic is each row's fp32 `rstd`."""
    function = Function("rms_norm", eps, values=return_output, statistics=return_stats)
    return _cast(function, Inputs(x, weight=weight), format, **cast)


def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    format: _Format,
    *,
    eps: float = 1e-5,
    return_output: bool = False,
    return_stats: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of the layer norm over x's last axis. Its statistics are `mean` and `rstd`."""
    function = Function("layer_norm", eps, values=return_output, statistics=return_stats)
    return _cast(function, Inputs(x, weight=weight, bias=bias), format, **cast)


def bias_backward(grad: torch.Tensor, format: _Format, **cast: Unpack[CastKeywords]) -> Any:
    """The cast of `grad`, and its fp32 column sums, which are the gradient of a bias."""
    check_input(grad, "grad")
    return _cast(Function(sums=True), Inputs(grad), format, **cast)


def silu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    format: _Format,
    *,
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """The cast of x's gradient, from that of `silu(x)`. The bias's is its column sums."""
    function = Function("silu", values=return_output, sums=return_bias_grad)
    return _backward(function, grad, Inputs(x), format, cast)


def gelu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    format: _Format,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """As `silu_backward`, for `gelu`."""
    function = Function(_gelu(approximate), values=return_output, sums=return_bias_grad)
    return _backward(function, grad, Inputs(x), format, cast)


def swiglu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """As `silu_backward`, for `swiglu`. The gradients of the gate and of `up` are one matrix."""
    function = Function("silu", values=return_output, sums=return_bias_grad)
    return _backward(function, grad, *_gated(x, up, format), cast)


def geglu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Unpack[CastKeywords],
) -> Any:
    """As `swiglu_backward`, for `geglu`."""
    function = Function(_gelu(approximate), values=return_output, sums=return_bias_grad)
    return _backward(function, grad, *_gated(x, up, format), cast)


def _gelu(approximate: str) -> FunctionName:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _gated(x: torch.Tensor, up: Any, format: Any) -> tuple[TensorInputs, Any]:
    if format is None and not isinstance(up, torch.Tensor):
        up, format = None, up
    if up is None:
        check_input(x)
        if x.shape[-1] % 2 != 0:
            raise ValueError(
                "x must hold the gate and up as two halves of its last axis, and that has the odd "
                f"width {x.shape[-1]}"
            )
        x, up = x.detach().split([x.shape[-1] // 2] * 2, dim=-1)
    return Inputs(x, up), format


def _backward(
    function: Function, grad: torch.Tensor, inputs: TensorInputs, format: Any, cast: CastKeywords
) -> Any:
    if grad is None:
        raise TypeError("grad must be a torch.Tensor, got None")
    return _cast(function, Inputs(inputs.x, inputs.up, grad), format, **cast)


def _cast(
    function: Function,
    inputs: TensorInputs,
    format: _Format,
    /,
    *,
    direction: Literal["rowwise", "columnwise", "both"] = "rowwise",
    layout: Layout | None = None,
    transposed: bool = False,
    out: QuantizedTensor | Sequence[QuantizedTensor] | None = None,
    skip: torch.Tensor | None = None,
    amax: torch.Tensor | Sequence[torch.Tensor] | None = None,
    scale: torch.Tensor | None = None,
    amax_out: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    **unknown: Any,
) -> Any:
    if unknown:
        raise TypeError(f"this fused cast takes no {next(iter(unknown))}=")
    axes = block_axes(direction)
    if transposed and direction == "rowwise":
        raise ValueError(
            "transposed=True applies to a columnwise result; give that direction, or 'both'"
        )
    is_pair = direction == "both"
    if layout is None:
        layout = requests.gemm_layout(format) if is_pair else "linear"
    if is_pair and out is not None:
        requests.check_pair(out)
    outs: Any = out if is_pair or out is None else (out,)

    request = Request(format, layout, axes, bool(transposed), hadamard)
    options = gather(inputs.x, amax, scale, amax_out, rounding, seed, generator, skip)
    casts, outputs = fused.cast(function, inputs, request, outs, options)
    result, further = tuple(casts) if is_pair else casts[0], present(outputs)
    return (result, *further) if further else result
