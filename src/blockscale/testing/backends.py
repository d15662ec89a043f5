"""The reference's results, and the choice of a backend to compare with them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from .. import reference
from ..checks import check_input
from ..formats import Format, get_format
from ..layouts import Direction, Layout, block_axis, buffer_specs, matrix_shape
from ..ops import backends, lists, plans
from ..tensor import QuantizedTensor


@contextlib.contextmanager
def use_backend(name: str, *, arch: int | None = None) -> Iterator[None]:
    """Run every operation of this process on "triton", "numba" or "reference".

    With `arch`, Triton takes the code path of an older GPU, such as 80 for Ampere's. Under
    `TRITON_INTERPRET=1` it takes CPU tensors.
    """
    backends.check_name(name)
    if arch is not None and (name != "triton" or arch < 80):
        raise ValueError(f"arch is for the triton backend and starts at 80, got {arch} for {name}")
    previous, backends.forced = backends.forced, backends.Backend(name, arch)
    _forget_plans()
    try:
        yield
    finally:
        backends.forced = previous
        _forget_plans()


def _forget_plans() -> None:
    for cache in (plans.cache, lists.by_signature, lists.by_outline, lists.checked):
        cache.clear()


def reference_quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
) -> QuantizedTensor:
    """What `quantize` must return, in plain torch on x's device and with none of its planning."""
    check_input(x)
    axis = block_axis(direction)
    codes, scales = reference.quantize(x.reshape(matrix_shape(x.shape)), get_format(format), axis)
    if layout == "swizzled":
        scales = reference.swizzle(scales, axis)
    return QuantizedTensor.from_buffers(
        codes.view(x.shape), scales, format, direction=direction, layout=layout, dtype=x.dtype
    )


def linear_parts(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes as a matrix and the scales in linear order, both `uint8`."""
    codes, scales = q._buffers
    if q.layout == "swizzled":
        shape = buffer_specs(q.format, q.shape, q.direction, "linear")["scales"].shape
        scales = reference.unswizzle(scales, shape, block_axis(q.direction))
    return codes.view(matrix_shape(q.shape)), scales


def reference_dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """What `dequantize` must return."""
    axis = block_axis(q.direction)
    return reference.dequantize(*linear_parts(q), q.format, axis, dtype or q.dtype).view(q.shape)
