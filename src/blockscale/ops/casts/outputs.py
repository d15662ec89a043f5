"""Checks a `QuantizedTensor` that is given as `out=`."""

import torch

from ...checks import check_device
from ...layouts import may_overlap_itself
from ...tensor import Encoding, QuantizedTensor


def check_out(
    name: str, out: object, encoding: Encoding, shape: tuple[int, ...], device: torch.device
) -> None:
    if not isinstance(out, QuantizedTensor):
        raise TypeError(
            f"{name} must be a QuantizedTensor, such as blockscale.empty returns, "
            f"got {type(out).__name__}"
        )
    out._check(name)
    for field, actual, expected in (
        ("format", out.format.name, encoding.format.name),
        ("direction", out.direction, encoding.direction),
        ("layout", out.layout, encoding.layout),
        ("dtype", out.dtype, encoding.dtype),
        ("hadamard", out.hadamard, encoding.hadamard),
        ("groups", _grouping(out._encoding), _grouping(encoding)),
        ("shape", tuple(out.shape), shape),
    ):
        if actual != expected:
            raise ValueError(f"{name} must have {field} {expected} for this call, got {actual}")
    check_device(name, out._raw_data, device)
    scales = out._raw_scales
    if scales.dim() == 2 and may_overlap_itself(scales.shape, scales.stride()):
        raise ValueError(
            f"the rows of {name}.scales overlap: their stride must be at least "
            f"{scales.shape[1]}, got strides {scales.stride()}"
        )


def _grouping(encoding: Encoding) -> str:
    groups = encoding.groups
    return "none" if groups is None else f"of {groups[0]} {groups[1]} sizes"
