"""The reference's results, and the choice of a backend to compare with them."""

import contextlib
from collections.abc import Iterator

import torch

from .. import reference
from ..checks import check_input
from ..formats import Format, Hadamard
from ..layouts import Direction, Layout, block_axis, buffer_specs, matrix_shape
from ..ops.casts.allocate import allocate
from ..ops.planning import backends, list_plans, plans
from ..reference import casts, codec, philox
from ..tensor import Encoding, QuantizedTensor


@contextlib.contextmanager
def use_backend(name: str, *, arch: int | None = None) -> Iterator[None]:
    """Within the block, run every operation of this process on "triton", "numba" or "reference".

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
    for cache in (plans.cache, list_plans.by_signature, list_plans.by_outline, list_plans.checked):
        cache.clear()


def reference_quantize(
    x: torch.Tensor,
    format: Format | str,
    *,
    direction: Direction = "rowwise",
    layout: Layout = "linear",
    amax: torch.Tensor | None = None,
    scale: torch.Tensor | None = None,
    hadamard: Hadamard = False,
    seed: torch.Tensor | None = None,
    result: int = 0,
    importance: torch.Tensor | None = None,
    min_amax: torch.Tensor | None = None,
) -> QuantizedTensor:
    """What `quantize` must return, in plain torch on x's device and with none of its planning.

    The arguments are those of `quantize`, but rounding is stochastic if there is a `seed`. `result`
    is 1 for the second result of `quantize_both`, which takes other random bits.
    """
    check_input(x)
    shape, axis = matrix_shape(x.shape), block_axis(direction)
    encoding = Encoding.of(x.shape, format, axis, layout, x.dtype, hadamard)
    codes, scales, *tensor_scale = reference.quantize(
        x.reshape(shape),
        encoding.format,
        axis,
        transform=hadamard,
        amax=None if amax is None else amax.to(x.device),
        scale=None if scale is None else scale.to(x.device),
        noise=None if seed is None else philox.noise(seed.to(x.device), *shape, result),
        importance=None if importance is None else importance.to(x.device),
        min_amax=None if min_amax is None else min_amax.to(x.device),
    )
    if layout == "swizzled":
        scales = reference.swizzle(scales, axis)
    q = allocate(encoding, x.shape, x.device)
    parts = codec.pack(codes, encoding.format.element), scales, *tensor_scale
    for buffer, part in zip(q._parts().values(), parts, strict=True):
        buffer.copy_(part.view(buffer.shape))
    return q


def linear_parts(q: QuantizedTensor) -> casts.Parts:
    """A matrix with a `uint8` for each code, the scales in linear order, and any tensor scale."""
    data, scales, *tensor_scale = q._parts().values()
    shape, axis = matrix_shape(q.shape), q._encoding.axis
    linear = buffer_specs(q.format, shape, axis, "linear")
    if q.layout == "swizzled":
        scales = reference.unswizzle(scales, linear["scales"].shape, axis)
    codes = codec.unpack(data.view(linear["data"].shape), q.format.element, shape[1])
    return codes, scales, *tensor_scale


def reference_dequantize(q: QuantizedTensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """What `dequantize` must return, in plain torch. `dtype` is by default that of `q`."""
    parts, axis = linear_parts(q), q._encoding.axis
    return reference.dequantize(parts, q.format, axis, dtype or q.dtype, q.hadamard).view(q.shape)
