"""The activations of `LayerNormMLP`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...jobs.casts import FunctionName


class Activation(NamedTuple):
    compute: Callable[..., Tensor]
    #: Whether its input is the gate and `up`, side by side.
    is_gated: bool = False
    #: Its name in a step, if a cast can compute it.
    fused: FunctionName | None = None


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _quick_gelu(x: Tensor, alpha: float = 1.702) -> Tensor:
    wide = x.float()
    return (wide * torch.sigmoid(alpha * wide)).to(x.dtype)


def _squared_relu(x: Tensor) -> Tensor:
    positive = F.relu(x)
    return positive * positive  # torch.autocast would widen a power


def _gated(function: Callable[[Tensor], Tensor], fused: FunctionName | None = None) -> Activation:
    def compute(x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return function(gate) * up

    return Activation(compute, True, fused)


def _clamped_swiglu(
    x: Tensor, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0
) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    up = up.clamp(-limit, limit) + glu_linear_offset
    return (_quick_gelu(gate.clamp(max=limit), alpha) * up).to(x.dtype)


_ACTIVATIONS = {
    "gelu": Activation(_gelu, fused="gelu_tanh"),
    "qgelu": Activation(_quick_gelu),
    "relu": Activation(F.relu),
    "srelu": Activation(_squared_relu),
    "silu": Activation(F.silu, fused="silu"),
    "glu": _gated(torch.sigmoid),
    "geglu": _gated(_gelu, "gelu_tanh"),
    "qgeglu": _gated(_quick_gelu),
    "reglu": _gated(F.relu),
    "sreglu": _gated(_squared_relu),
    "swiglu": _gated(F.silu, "silu"),
    "clamped_swiglu": Activation(_clamped_swiglu, is_gated=True),
}


def get_activation(name: str, parameters: dict[str, float] | None) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; the choices are {', '.join(_ACTIVATIONS)}")
    activation = _ACTIVATIONS[name]
    if not parameters:
        return activation
    known = {"limit", "alpha", "glu_linear_offset"} if name == "clamped_swiglu" else set()
    if unknown := parameters.keys() - known:
        raise ValueError(f"the activation {name!r} has no parameter {min(unknown)!r}")
    return activation._replace(compute=functools.partial(activation.compute, **parameters))
