"""The functions that a cast can be fused with, in fp32."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..jobs import Addresses, FusedJob, Kernel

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


def _activate(x: torch.Tensor, function: str, given: dict[str, torch.Tensor]) -> torch.Tensor:
    gate, up, grad = _gate(x, function), given.get("up"), given.get("grad")
    if grad is None:
        return x * gate if up is None else x * gate * up
    if up is None:
        return grad * _slope(x, gate, function)
    return torch.cat([grad * (up * _slope(x, gate, function)), grad * (x * gate)], dim=1)


def _normalize(
    x: torch.Tensor, job: FusedJob, given: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    found = {}
    if job.function == "layer_norm":
        found["mean_out"] = x.mean(1, keepdim=True)
        x = x - found["mean_out"]
    found["rstd_out"] = (x.square().mean(1, keepdim=True) + job.eps).rsqrt()
    x = x * found["rstd_out"]
    if "weight" in given:
        x = x * given["weight"]
    return found | {"values_out": x + given["bias"] if "bias" in given else x}


def plan_fused(job: FusedJob) -> Kernel:
    """For a job without results."""

    def run(tensors: Sequence[torch.Tensor], addresses: Addresses) -> None:
        x, *further = (tensor.data for tensor in tensors)
        given = dict(zip(job.given, further, strict=True))
        if job.is_norm:
            found = _normalize(x.float(), job, given)
        elif job.function == "identity":
            found = {"values_out": x}
        else:
            found = {"values_out": _activate(x.float(), job.function, given)}
        for name in found.keys() & given.keys():
            given[name].copy_(found[name].reshape(given[name].shape))
        if "sums_out" in given:
            values = given.get("values_out", x).view(job.rows, job.columns)
            torch.sum(values, 0, dtype=torch.float32, out=given["sums_out"])

    return run
