"""Activations, their gradients and norms, each cast in the pass that computes it.

Every function takes its inputs, a format, and then `quantize`'s options, with two more choices:

- `direction="both"` gives a pair, as `quantize_both` does, and by default swizzled scales.
- `transposed=True` gives the columnwise result as the rowwise cast of the transpose.

The values are rounded to the input's dtype before the cast, as they would be in two steps. With
any `return_...` option the result is a tuple: the cast, then what was asked for, in the order of
the signature. Nothing here has a gradient; `blockscale.nn` has the layers that train.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch

from .checks import check_directions, check_input
from .formats import Format
from .layouts import Layout
from .ops import fused, options, requests
from .ops.options import Rounding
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


def silu(x: torch.Tensor, format: _Format, *, return_output: bool = False, **cast: Any) -> Any:
    """The cast of `F.silu(x)`."""
    return _cast("silu", {"x": x}, format, {"values_out": return_output}, **cast)


def gelu(
    x: torch.Tensor,
    format: _Format,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    **cast: Any,
) -> Any:
    """The cast of `F.gelu(x, approximate=approximate)`."""
    return _cast(_gelu(approximate), {"x": x}, format, {"values_out": return_output}, **cast)


def swiglu(
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    return_output: bool = False,
    **cast: Any,
) -> Any:
    """The cast of `F.silu(gate) * up`.

    `swiglu(x, format)` takes the halves of x's last axis, the gate first, and
    `swiglu(gate, up, format)` two tensors.
    """
    return _cast("silu", *_gated(x, up, format), {"values_out": return_output}, **cast)


def geglu(
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    **cast: Any,
) -> Any:
    """The cast of `F.gelu(gate) * up`, whose inputs are as in `swiglu`."""
    return _cast(_gelu(approximate), *_gated(x, up, format), {"values_out": return_output}, **cast)


def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    format: _Format,
    *,
    eps: float = 1e-5,
    return_output: bool = False,
    return_stats: bool = False,
    **cast: Any,
) -> Any:
    """The cast of the RMS norm over x's last axis. Its statistic is each row's fp32 `rstd`."""
    wanted = {"values_out": return_output, "rstd_out": return_stats}
    return _cast("rms_norm", {"x": x, "weight": weight}, format, wanted, eps, **cast)


def layer_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    format: _Format,
    *,
    eps: float = 1e-5,
    return_output: bool = False,
    return_stats: bool = False,
    **cast: Any,
) -> Any:
    """The cast of the layer norm over x's last axis. Its statistics are `mean` and `rstd`."""
    wanted = {"values_out": return_output, "mean_out": return_stats, "rstd_out": return_stats}
    return _cast(
        "layer_norm", {"x": x, "weight": weight, "bias": bias}, format, wanted, eps, **cast
    )


def bias_backward(grad: torch.Tensor, format: _Format, **cast: Any) -> Any:
    """The cast of `grad`, and its fp32 column sums, which are the gradient of a bias."""
    check_input(grad, "grad")
    return _cast("identity", {"x": grad}, format, {"sums_out": True}, **cast)


def silu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    format: _Format,
    *,
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Any,
) -> Any:
    """The cast of x's gradient, from that of `silu(x)`. The bias's is its column sums."""
    return _backward("silu", grad, {"x": x}, format, return_output, return_bias_grad, cast)


def gelu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    format: _Format,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Any,
) -> Any:
    """As `silu_backward`, for `gelu`."""
    return _backward(
        _gelu(approximate), grad, {"x": x}, format, return_output, return_bias_grad, cast
    )


def swiglu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Any,
) -> Any:
    """As `silu_backward`, for `swiglu`. The gradients of the gate and of `up` are one matrix."""
    return _backward("silu", grad, *_gated(x, up, format), return_output, return_bias_grad, cast)


def geglu_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    up: _Up | None = None,
    format: _Format | None = None,
    *,
    approximate: _Approximate = "none",
    return_output: bool = False,
    return_bias_grad: bool = False,
    **cast: Any,
) -> Any:
    """As `swiglu_backward`, for `geglu`."""
    inputs, format = _gated(x, up, format)
    return _backward(
        _gelu(approximate), grad, inputs, format, return_output, return_bias_grad, cast
    )


def _gelu(approximate: str) -> str:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return "gelu_tanh" if approximate == "tanh" else "gelu"


def _gated(x: torch.Tensor, up: Any, format: Any) -> tuple[dict[str, Any], Any]:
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
    return {"x": x, "up": up}, format


def _backward(
    function: str,
    grad: torch.Tensor,
    inputs: dict[str, Any],
    format: _Format,
    output: bool,
    sums: bool,
    cast: dict[str, Any],
) -> Any:
    if grad is None:
        raise TypeError("grad must be a torch.Tensor, got None")
    wanted = {"values_out": output, "sums_out": sums}
    return _cast(function, inputs | {"grad": grad}, format, wanted, **cast)


def _cast(
    function: str,
    inputs: dict[str, Any],
    format: _Format,
    wanted: dict[str, bool],
    eps: float = 0.0,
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
    hadamard: bool = False,
    rounding: Rounding = "nearest",
    seed: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    **unknown: Any,
) -> Any:
    if unknown:
        raise TypeError(f"this fused cast takes no {next(iter(unknown))}=")
    check_directions(direction)
    if transposed and direction == "rowwise":
        raise ValueError(
            "transposed=True applies to a columnwise result; give that direction, or 'both'"
        )
    is_pair = direction == "both"
    results = ("both_transposed" if is_pair else "transposed") if transposed else direction
    if layout is None:
        layout = requests.gemm_layout(format) if is_pair else "linear"
    if is_pair and out is not None:
        requests.check_pair(out)
    outs: Any = out if is_pair or out is None else (out,)

    given = options.gather(inputs["x"], amax, scale, amax_out, rounding, seed, generator, skip)
    present = {name: tensor for name, tensor in inputs.items() if tensor is not None or name == "x"}
    described = fused.Function(function, tuple([name for name in wanted if wanted[name]]), eps)
    casts, outputs = fused.run(described, present, (format, layout, results, hadamard), outs, given)
    result = tuple(casts) if is_pair else casts[0]
    return (result, *outputs.values()) if outputs else result
