"""The functions that a cast can be fused with, in fp32."""

from collections.abc import Sequence

import torch

from ..jobs import Addresses, Kernel
from ..jobs.casts import Function, FusedJob, Inputs, Outputs, filled

_TANH_LINEAR, _TANH_CUBIC = 2 * 0.7978845608028654, 2 * 0.7978845608028654 * 0.044715
_DENSITY_AT_ZERO = 0.3989422804014327


def _gate(x: torch.Tensor, function: str) -> torch.Tensor:
    """Each activation is `x * gate(x)`. These forms stay precise where the gate is small."""
    if function == "gelu":
        return torch.special.erfc(x * -(0.5**0.5)).mul_(0.5)  # type: ignore[no-any-return]
    return torch.sigmoid(x if function == "silu" else x * (_TANH_LINEAR + _TANH_CUBIC * x * x))


def _slope(x: torch.Tensor, gate: torch.Tensor, function: str) -> torch.Tensor:
    """Of the activation."""
    if function == "gelu":
        return gate + x * (_DENSITY_AT_ZERO * torch.exp(-0.5 * x * x))
    inner = 1.0 if function == "silu" else _TANH_LINEAR + 3 * _TANH_CUBIC * x * x
    return gate + x * (gate * (1 - gate) * inner)


def activate(function: str, inputs: Inputs[torch.Tensor]) -> torch.Tensor:
    x, up, grad = inputs.x.float(), inputs.up, inputs.grad
    gate = _gate(x, function)
    if grad is None:
        return x * gate if up is None else x * gate * up
    if up is None:
        return grad * _slope(x, gate, function)
    return torch.cat([grad * (up * _slope(x, gate, function)), grad * (x * gate)], dim=1)


def _normalize(function: Function, inputs: Inputs[torch.Tensor]) -> Outputs[torch.Tensor]:
    x, mean = inputs.x.float(), None
    if function.name == "layer_norm":
        mean = x.mean(1, keepdim=True)
        x = x - mean
    rstd = (x.square().mean(1, keepdim=True) + function.eps).rsqrt()
    x = x * rstd
    if inputs.weight is not None:
        x = x * inputs.weight
    return Outputs(x if inputs.bias is None else x + inputs.bias, mean=mean, rstd=rstd)


def plan_fused(job: FusedJob) -> Kernel:
    """For a job without results."""
    function = job.function

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        remaining = (tensor.data for tensor in tensors)
        inputs, outputs = filled(job.inputs, remaining), filled(function.outputs, remaining)
        if function.is_norm:
            found = _normalize(function, inputs)
        else:
            found = Outputs(
                None if function.name == "identity" else activate(function.name, inputs)
            )
        for output, value in zip(outputs, found, strict=True):
            if output is not None and value is not None:
                output.copy_(value.reshape(output.shape))
        if function.sums:
            values = outputs.values if function.values else inputs.x
            torch.sum(values.view(job.rows, job.columns), 0, dtype=torch.float32, out=outputs.sums)

    return run
